//! Sorting on the CPU only as far as a set of positions needs.

/// Below this, counting costs more than sorting.
const SMALL: usize = 48;
/// The counters then stay in the second-level cache.
const MOST_BUCKETS: usize = 1 << 15;
/// Up to this many positions, repeated selection beats a pass of buckets.
const FEW_POSITIONS: usize = 6;

/// Puts the keys of the ascending `positions` where a sort would.
pub fn select(keys: &mut [u64], positions: &[usize], spare: &mut Vec<u64>) {
    if positions.len() > FEW_POSITIONS {
        return sort_around(keys, positions, spare);
    }
    let mut done = 0;
    for &position in positions {
        if position >= done {
            keys[done..].select_nth_unstable(position - done);
            done = position + 1;
        }
    }
}

/// As [`select`], and each selected key also has all its equals beside it.
///
/// Keys are spread over buckets by their leading bits, and only the buckets that hold a position
/// are looked at again. Each level rescales to its own keys' range, so clusters cost one more pass.
pub fn sort_around(keys: &mut [u64], positions: &[usize], spare: &mut Vec<u64>) {
    if spare.len() < keys.len() {
        spare.resize(keys.len(), 0);
    }
    sort_range(keys, 0, positions, spare);
}

fn sort_range(keys: &mut [u64], first: usize, mut positions: &[usize], spare: &mut [u64]) {
    if keys.len() <= SMALL || keys.len() > u32::MAX as usize {
        return keys.sort_unstable();
    }
    let (min, max) = extremes(keys);
    if min == max {
        return;
    }
    let bits = keys.len().min(MOST_BUCKETS).next_power_of_two().ilog2();
    let shift = ((max - min).ilog2() + 1).saturating_sub(bits);
    let bucket = |key: u64| ((key - min) >> shift) as usize;
    let mut ends = vec![0u32; bucket(max) + 1];
    keys.iter().for_each(|&key| ends[bucket(key)] += 1);
    let mut start = 0;
    for end in &mut ends {
        start += std::mem::replace(end, start);
    }
    for &key in &*keys {
        let end = &mut ends[bucket(key)];
        spare[*end as usize] = key;
        *end += 1;
    }
    keys.copy_from_slice(&spare[..keys.len()]);

    while let Some(&position) = positions.first() {
        let bucket = bucket(keys[position - first]);
        let start = bucket.checked_sub(1).map_or(0, |before| ends[before]) as usize;
        let end = ends[bucket] as usize;
        let inside = positions.iter().take_while(|&&at| at < first + end).count();
        sort_range(
            &mut keys[start..end],
            first + start,
            &positions[..inside],
            spare,
        );
        positions = &positions[inside..];
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn extremes(keys: &[u64]) -> (u64, u64) {
    let widen = |(min, max): (u64, u64), &key: &u64| (min.min(key), max.max(key));
    keys.iter().fold((u64::MAX, 0), widen)
}
