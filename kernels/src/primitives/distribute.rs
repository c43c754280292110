//! The two loops of a counting sort on the CPU.
//!
//! Each takes a batch of items through one step before the next. Virtual machines commonly forbid
//! a load to pass a store whose address is not known yet, and one item at a time then waits out
//! every load in turn.

use std::ops::AddAssign;

const BATCH: usize = 8;

/// Adds one to the count of each item's bucket.
#[inline(always)]
pub fn tally<T: Copy, C: AddAssign + From<u8>>(
    items: &[T],
    bucket: impl Fn(T) -> usize,
    counts: &mut [C],
) {
    let (batches, rest) = items.as_chunks::<BATCH>();
    for batch in batches {
        let mut buckets = [0; BATCH];
        for index in 0..BATCH {
            buckets[index] = bucket(batch[index]);
        }
        for bucket in buckets {
            counts[bucket] += C::from(1);
        }
    }
    rest.iter()
        .for_each(|&item| counts[bucket(item)] += C::from(1));
}

/// Calls `put(place, item, row)` with the next place of each item's bucket, and the row beside it.
#[inline(always)]
pub fn scatter<T: Copy, R: Copy, C: Copy + AddAssign + From<u8>>(
    items: &[T],
    rows: &[R],
    bucket: impl Fn(T) -> usize,
    cursors: &mut [C],
    mut put: impl FnMut(C, T, R),
) {
    let mut claim = |bucket: usize| {
        let place = cursors[bucket];
        cursors[bucket] += C::from(1);
        place
    };
    let (items, rows) = (items.as_chunks::<BATCH>(), rows.as_chunks::<BATCH>());
    for (items, rows) in items.0.iter().zip(rows.0) {
        let (mut buckets, mut places, rows) = ([0; BATCH], [C::from(0); BATCH], *rows);
        for index in 0..BATCH {
            buckets[index] = bucket(items[index]);
        }
        for index in 0..BATCH {
            places[index] = claim(buckets[index]);
        }
        for index in 0..BATCH {
            put(places[index], items[index], rows[index]);
        }
    }
    for (&item, &row) in items.1.iter().zip(rows.1) {
        put(claim(bucket(item)), item, row);
    }
}
