//! The CPU's seeds: each cluster's own points are compared with all the points near it. One large product
//! costs a CPU far less than the teams that would find as much.

use super::cpu::{Cpu, key, merge, threshold};
use super::shape::EMPTY;
use crate::Result;

/// The points that are compared with a cluster's members at a time.
const HOMES: usize = 96;
/// A larger cluster, such as a pile of copies, is scanned in windows of this many, or time would be quadratic.
const MOST_MEMBERS: usize = 8192;
/// The values of the members that are in the cache at a time.
const TILE_VALUES: usize = 1 << 16;
const LANES: usize = 16;

/// Fills the lists of the points from `first` on with the nearest of `members`, which are in order.
pub(super) fn scan(engine: &Cpu<'_>, first: u32, members: &[u32], lists: &mut [u64]) -> Result<()> {
    let (width, dim) = (engine.shape.width, engine.space.format.dim);
    let (mut homes, mut others) = (engine.tile(), engine.tile());
    let (mut distances, mut arrivals) = (Vec::new(), Vec::new());
    for (first, lists) in (first..)
        .step_by(MOST_MEMBERS / 4)
        .zip(lists.chunks_mut(MOST_MEMBERS / 4 * width))
    {
        let own = members.partition_point(|&member| member < first);
        let start = own
            .saturating_sub(MOST_MEMBERS / 3)
            .min(members.len().saturating_sub(MOST_MEMBERS));
        let window = &members[start..members.len().min(start + MOST_MEMBERS)];
        let share = window.len().div_ceil(
            (window.len() * dim)
                .div_ceil(TILE_VALUES)
                .min(window.len().div_ceil(512)),
        );
        for members in window.chunks(share) {
            others.members = members.to_vec();
            others.load(first);
            let stride = members.len().next_multiple_of(LANES);
            for (start, lists) in (first..)
                .step_by(HOMES)
                .zip(lists.chunks_mut(HOMES * width))
            {
                engine.job.check()?;
                homes.members = (start..).take(lists.len() / width).collect();
                homes.load(first);
                distances.clear();
                distances.resize(homes.members.len() * stride, f32::NAN);
                homes.compare(&others, &mut distances)?;
                for ((point, list), distances) in (start..)
                    .zip(lists.chunks_mut(width))
                    .zip(distances.chunks(stride))
                {
                    passing(distances, members, list, &mut arrivals);
                    arrivals.retain(|&key| key as u32 != point);
                    arrivals.sort_unstable();
                    merge(list, &arrivals);
                }
            }
        }
    }
    Ok(())
}

/// The keys of the members that may belong in the list. While that has room, the least distances of 128
/// interleaved shares of them set a limit that few more than enough pass.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn passing(distances: &[f32], members: &[u32], list: &[u64], arrivals: &mut Vec<u64>) {
    let mut limit = threshold(list);
    if list[list.len() - 1] == EMPTY && list.len() < 128 {
        let mut least = [f32::INFINITY; 128];
        for distances in distances.chunks(128) {
            for (least, &distance) in least.iter_mut().zip(distances) {
                *least = if distance < *least { distance } else { *least };
            }
        }
        limit = least
            .select_nth_unstable_by(list.len(), f32::total_cmp)
            .1
            .next_up();
    }
    arrivals.clear();
    for (run, distances) in distances.as_chunks::<LANES>().0.iter().enumerate() {
        let passes = |lane: usize| u32::from(distances[lane] < limit) << lane;
        let mut passed = (0..LANES).map(passes).fold(0, |passed, bit| passed | bit);
        while passed != 0 {
            let lane = passed.trailing_zeros() as usize;
            arrivals.push(key(distances[lane], members[run * LANES + lane]));
            passed &= passed - 1;
        }
    }
}
