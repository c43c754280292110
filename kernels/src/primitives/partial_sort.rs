//! Sorting on the CPU only as far as a set of positions needs.

use super::distribute::{scatter, tally};

/// Up to this many keys, counting costs more than sorting.
const SMALL: usize = 48;
/// A pass has between one and two buckets for each key, up to this many keys.
const BUCKETED_KEYS: usize = 1 << 14;
/// Up to this many positions, repeated selection beats a pass of buckets.
const FEW_POSITIONS: usize = 6;

/// Fills `keys` from `parts`, with the keys of the ascending `positions` where a sort would put them.
pub fn select(parts: &[&[u64]], positions: &[usize], keys: &mut [u64]) {
    if positions.len() > FEW_POSITIONS {
        return sort_around(parts, positions, keys);
    }
    concatenate(parts, keys);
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
pub fn sort_around(parts: &[&[u64]], positions: &[usize], keys: &mut [u64]) {
    spread(parts, 0, positions, keys);
}

pub fn concatenate(parts: &[&[u64]], mut words: &mut [u64]) {
    for part in parts {
        let head;
        (head, words) = words.split_at_mut(part.len());
        head.copy_from_slice(part);
    }
}

/// `first` is the position of `keys[0]`.
fn spread(parts: &[&[u64]], first: usize, mut positions: &[usize], keys: &mut [u64]) {
    let ranges = parts.iter().map(|part| extremes(part));
    let (min, max) = ranges.fold((u64::MAX, 0), |a, b| (a.0.min(b.0), a.1.max(b.1)));
    if min >= max || !(SMALL..=u32::MAX as usize).contains(&keys.len()) {
        concatenate(parts, keys);
        return keys.sort_unstable();
    }
    let bits = keys.len().min(BUCKETED_KEYS).next_power_of_two().ilog2() + 1;
    let shift = ((max - min).ilog2() + 1).saturating_sub(bits);
    let bucket = move |key: u64| ((key - min) >> shift) as usize;
    // After the scatter, bucket b is `bounds[b]..bounds[b + 1]`.
    let mut bounds = vec![0u32; bucket(max) + 2];
    let (cursors, mut start) = (&mut bounds[1..], 0);
    parts.iter().for_each(|part| tally(part, bucket, cursors));
    cursors
        .iter_mut()
        .for_each(|cursor| start += std::mem::replace(cursor, start));
    for part in parts {
        scatter(part, part, bucket, cursors, |place, key, _| {
            keys[place as usize] = key
        });
    }

    let mut copy = Vec::new();
    while let Some(&position) = positions.first() {
        let bucket = bucket(keys[position - first]);
        let (start, end) = (bounds[bucket] as usize, bounds[bucket + 1] as usize);
        let inside;
        (inside, positions) =
            positions.split_at(positions.iter().take_while(|&&at| at < first + end).count());
        let keys = &mut keys[start..end];
        if keys.len() <= SMALL {
            keys.sort_unstable();
        } else {
            keys.clone_into(&mut copy);
            spread(&[&copy], first + start, inside, keys);
        }
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn extremes(keys: &[u64]) -> (u64, u64) {
    // Two plain loops are what the compiler turns into the best vector code.
    let min = keys.iter().fold(u64::MAX, |min, &key| min.min(key));
    (min, keys.iter().fold(0, |max, &key| max.max(key)))
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn selected_keys_are_those_of_a_sort() {
        let mut rng = StdRng::seed_from_u64(1);
        for case in 0..400 {
            let (len, period) = (rng.random_range(1..12_000), rng.random_range(1..60));
            let key = |index: usize| match case % 5 {
                0 => rng.random(),
                1 => index as u64,
                2 => (index % period) as u64,
                3 => u64::MAX * u64::from(index.is_multiple_of(period)),
                _ => rng.random::<u64>() * u64::from(rng.random_bool(0.01)),
            };
            let mut all = Vec::from_iter((0..len).map(key));
            let picks = [
                0,
                len - 1,
                rng.random_range(0..len),
                rng.random_range(0..len),
            ];
            let pairs = picks.choose_multiple(&mut rng, 1 + case % 4);
            let mut positions = Vec::from_iter(pairs.flat_map(|&at| [at, (at + 1).min(len - 1)]));
            positions.sort_unstable();
            let (parts, mut keys) = (all.chunks(rng.random_range(1..=len)), vec![0; len]);
            select(&Vec::from_iter(parts), &positions, &mut keys);
            all.sort_unstable();
            assert!(
                positions.iter().all(|&at| keys[at] == all[at]),
                "case {case}"
            );
        }
    }
}
