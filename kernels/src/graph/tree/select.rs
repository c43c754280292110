//! Selection on all the threads. Without it, the top of a tree takes longer to build than all the rest.

use std::cmp::Ordering;

use rayon::prelude::*;

use crate::primitives::Shuffle;

/// What one thread takes at a time.
const TASK_ITEMS: usize = 1 << 13;
const LEAST_ITEMS: usize = 12 * TASK_ITEMS;
/// The wanted item's rank in a sample of this size is within `MARGIN` of its share, but for 1 time in 400.
const SAMPLE: usize = 1024;
const MARGIN: usize = 48;

/// As `select_nth_unstable_by`. Two pivots from a sample leave one thread just the items between them.
pub(super) fn select<T: Copy + Send + Sync>(
    items: &mut [T],
    nth: usize,
    compare: impl Fn(&T, &T) -> Ordering + Sync,
) {
    let mut unsettled = 0..items.len();
    if items.len() >= LEAST_ITEMS {
        let spread = Shuffle::new(0..items.len());
        let mut sample = Vec::from_iter((0..SAMPLE).map(|step| items[spread.at(step)]));
        sample.sort_unstable_by(&compare);
        let rank = nth * SAMPLE / items.len();
        for pivot in [rank.saturating_sub(MARGIN), (rank + MARGIN).min(SAMPLE - 1)] {
            let is_low = |item: &T| compare(item, &sample[pivot]).is_lt();
            match unsettled.start + partition(&mut items[unsettled.clone()], &is_low) {
                cut if cut <= nth => unsettled.start = cut,
                cut => unsettled.end = cut,
            }
        }
    }
    let nth = nth - unsettled.start;
    items[unsettled].select_nth_unstable_by(nth, compare);
}

/// Puts the low items first, and counts them.
fn partition<T: Send>(items: &mut [T], is_low: &(impl Fn(&T) -> bool + Sync)) -> usize {
    if items.len() <= TASK_ITEMS {
        let mut low = 0;
        for index in 0..items.len() {
            let step = usize::from(is_low(&items[index]));
            items.swap(low, index);
            low += step;
        }
        return low;
    }
    let (left, right) = items.split_at_mut(items.len() / 2);
    let (left_low, right_low) =
        rayon::join(|| partition(left, is_low), || partition(right, is_low));
    let misplaced = right_low.min(left.len() - left_low);
    (left[left_low..][..misplaced].par_chunks_mut(TASK_ITEMS))
        .zip(right[right_low - misplaced..right_low].par_chunks_mut(TASK_ITEMS))
        .for_each(|(high, low)| high.swap_with_slice(low));
    left_low + right_low
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_item_is_selected_from_any_order() {
        let len = LEAST_ITEMS + 1234;
        for stride in [1, len - 1, 7919] {
            for nth in [0, len / 2, len - 1] {
                let mut items = Vec::from_iter((0..len).map(|index| index * stride % len));
                select(&mut items, nth, usize::cmp);
                assert!(items[nth] == nth && items[..nth].iter().all(|&item| item < nth));
                items.sort_unstable();
                assert!(items.into_iter().eq(0..len));
            }
        }
    }
}
