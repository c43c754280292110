//! The walk of a tree on the CPU. `tree.cu` takes the same steps.

use std::collections::BinaryHeap;
use std::ops::Range;

use rayon::prelude::*;

use super::{AXES, Coordinates, Forest};
use crate::Result;
use crate::device::Job;
use crate::neighbors::Match;
use crate::vectors::Values;

/// Writes each point's list to an equal share of `matches`, and returns their lengths.
pub(super) fn search(
    job: &Job,
    forest: &Forest,
    wave: &Range<usize>,
    radius: f64,
    matches: &mut [Match],
) -> Result<Vec<u32>> {
    let width = matches.len() / wave.len();
    let each = matches.par_chunks_mut(width).zip(wave.clone());
    let walk = |walk: &mut Walk, (list, query)| {
        job.check()?;
        walk.run(forest, query, radius, list)
    };
    each.map_init(Walk::default, walk).collect()
}

#[derive(Default)]
struct Walk {
    /// The bits of a distance, which is never negative, and the row.
    best: BinaryHeap<(u64, u32)>,
    /// Nodes yet to be visited, and their gaps.
    stack: Vec<(usize, f64)>,
}

impl Walk {
    fn run(
        &mut self,
        forest: &Forest,
        query: usize,
        radius: f64,
        list: &mut [Match],
    ) -> Result<u32> {
        let Forest { nodes, points, .. } = forest;
        let values = |point: usize| {
            Values::F64(&forest.values.get(point).unwrap_or(&points[point].image)[..forest.dim])
        };
        let image = &points[query].image;
        let visit = |index: usize| (index, gap(image, &nodes[index].low, &nodes[index].high));
        // A match must come before this one.
        let (mut worst, mut reach) = ((radius, u32::MAX), forest.reach.at(radius));
        self.stack.push((points[query].root as usize, 0.0));
        while let Some((index, node_gap)) = self.stack.pop() {
            let node = &nodes[index];
            if node_gap > reach || (0.0, node.least_row) > worst {
                continue;
            }
            if node.right > 0 {
                let (left, right) = (visit(index + 1), visit(index + node.right as usize));
                self.stack.extend(if left.1 <= right.1 {
                    [right, left]
                } else {
                    [left, right]
                });
                continue;
            }
            for (other, point) in
                (node.first as usize..node.end as usize).zip(&points[node.first as usize..])
            {
                if other == query || gap(image, &point.image, &point.image) > reach {
                    continue;
                }
                let distance = forest.metric.distance(values(query), values(other))?;
                let Some(distance) = distance.filter(|&distance| (distance, point.row) < worst)
                else {
                    continue;
                };
                let found = (distance.abs().to_bits(), point.row);
                if self.best.len() < list.len() {
                    self.best.push(found);
                } else if let Some(mut last) = self.best.peek_mut() {
                    *last = found;
                }
                if let Some(&(bits, row)) =
                    self.best.peek().filter(|_| self.best.len() == list.len())
                {
                    worst = (f64::from_bits(bits), row);
                    reach = forest.reach.at(worst.0);
                }
            }
        }
        let mut found = std::mem::take(&mut self.best).into_vec();
        found.sort_unstable();
        let count = found.len() as u32;
        for (slot, (bits, row)) in list.iter_mut().zip(found.drain(..)) {
            (slot.distance, slot.row) = (f64::from_bits(bits), row as usize);
        }
        self.best = found.into();
        Ok(count)
    }
}

/// How far `image` lies outside a box, along the axis on which it lies farthest.
#[inline]
fn gap(image: &Coordinates, low: &Coordinates, high: &Coordinates) -> f64 {
    // Images are finite, so this needs none of the care that `f64::max` takes over NaN.
    let larger = |a: f64, b: f64| if a > b { a } else { b };
    let outside = |axis: usize| larger(low[axis] - image[axis], image[axis] - high[axis]);
    (0..AXES).map(outside).fold(0.0, larger)
}
