//! Pruning by detours. The link from a node to its j-th neighbour has a detour through each earlier
//! neighbour that itself ranks that one before j. A walk would find those anyway, so the links with the
//! fewest detours are kept. Only ranks are read, so every metric is pruned alike.

use std::time::Duration;

use rayon::prelude::*;

use super::DEGREE;
use crate::Result;
use crate::device::{Job, Launch, Program, Source, Stream};
use crate::index::layout::NONE;
use crate::primitives::prefetch;

/// The nearest neighbours from which links are chosen.
pub(super) const NEIGHBORS: usize = 2 * DEGREE;
const WARPS: usize = 4;
const TASK_NODES: usize = 1024;

static SOURCE: Source = Source {
    name: "walk_prune",
    code: include_str!("prune.cu"),
    headers: &[],
};

pub(crate) fn programs() -> [Program; 1] {
    [Program::new(&SOURCE)
        .define("NEIGHBORS", NEIGHBORS)
        .define("DEGREE", DEGREE)
        .define("WARPS", WARPS)]
}

/// Each node's links, best first. Short lists end in [`NONE`], and so do their links.
pub(super) fn prune(job: &Job, nearest: &[[u32; NEIGHBORS]]) -> Result<Vec<[u32; DEGREE]>> {
    let micros = 8 * nearest.len() / rayon::current_num_threads();
    if let Some(stream) = job.place(Duration::from_micros(micros.saturating_sub(1000) as u64))?
        && let Some(pruned) = job.or_cpu(on_gpu(&stream, nearest))?
    {
        return Ok(pruned);
    }
    let each = nearest.par_iter().with_min_len(TASK_NODES);
    let prune = |ranks: &mut Vec<u8>, own| job.check().map(|()| on_cpu(nearest, own, ranks));
    each.map_init(|| vec![0; nearest.len()], prune).collect()
}

fn on_gpu(stream: &Stream, nearest: &[[u32; NEIGHBORS]]) -> Result<Vec<[u32; DEGREE]>> {
    let (lists, pruned) = (stream.upload(nearest)?, stream.alloc(nearest.len())?);
    let launch = Launch::covering(32 * nearest.len(), 32 * WARPS);
    let kernel = stream.kernel(&programs()[0], "prune")?;
    // SAFETY: there is a warp for each node, and each neighbour is a node or `NONE`.
    unsafe { stream.launch(kernel, launch, &[&lists, &(nearest.len() as u32), &pruned]) }?;
    stream.download(&pruned)
}

/// `ranks` has a zero for each node, and is left so. The first neighbour has no detour, so zero is no rank.
fn on_cpu(nearest: &[[u32; NEIGHBORS]], own: &[u32; NEIGHBORS], ranks: &mut [u8]) -> [u32; DEGREE] {
    let listed = || (0..).zip(own.iter().take_while(|&&node| node != NONE));
    for (rank, &node) in listed() {
        ranks[node as usize] = rank;
        (nearest[node as usize].chunks(16)).for_each(|line| prefetch(line.as_ptr()));
    }
    let mut detours = [0u32; NEIGHBORS];
    for (first, &through) in listed() {
        for (second, &node) in (0..).zip(&nearest[through as usize]) {
            if let Some(&rank) = ranks
                .get(node as usize)
                .filter(|&&rank| rank > first.max(second))
            {
                detours[rank as usize] += 1;
            }
        }
    }
    let mut keys = [(u32::MAX, NONE); NEIGHBORS];
    for (rank, &node) in listed() {
        ranks[node as usize] = 0;
        keys[rank as usize] = (detours[rank as usize] << 8 | u32::from(rank), node);
    }
    keys.sort_unstable();
    std::array::from_fn(|rank| keys[rank].1)
}
