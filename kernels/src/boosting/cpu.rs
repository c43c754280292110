//! Growing trees on the CPU. Rows live in chunks, which threads take in turn.

use std::mem;
use std::ops::Range;

use parking_lot::Mutex;
use rayon::prelude::*;

use super::bins::LANES;
use super::chunk::{COUNT_BITS, Chunk, Fork, accumulate};
use super::loss::gradients;
use super::split::{Candidate, Judge};
use super::train::{Learner, Problem};
use super::tree::{Limits, Node, Sums, Units};
use crate::Result;
use crate::device::Job;

const CHUNK_ROWS: Range<usize> = 1 << 13..1 << 16;
/// Threads get about this many tasks each.
const TASKS_PER_THREAD: usize = 3;

pub(super) struct CpuLearner<'a> {
    problem: &'a Problem<'a>,
    limits: Limits,
    chunks: Vec<Chunk>,
    units: Vec<Units>,
    nodes: Vec<Node>,
    /// The level's first node, its pairs of siblings, and the histograms of the level above.
    first: usize,
    pairs: Vec<Pair>,
    histograms: Vec<Vec<Sums>>,
    trees: Vec<Vec<Node>>,
}

/// Two siblings. The root is the smaller of a pair with no parent.
#[derive(Clone, Copy)]
struct Pair {
    /// Its place in the level above.
    parent: Option<usize>,
    /// 0 for the left, 1 for the right.
    smaller: usize,
}

impl<'a> CpuLearner<'a> {
    pub(super) fn new(job: &Job, problem: &'a Problem<'a>) -> Result<Self> {
        let rows = problem.values.rows();
        let len = rows
            .div_ceil(TASKS_PER_THREAD * rayon::current_num_threads())
            .clamp(CHUNK_ROWS.start, CHUNK_ROWS.end);
        let cuts: Vec<_> = problem.bins.iter().map(|bins| bins.padded_cuts()).collect();
        let load = |start: usize| {
            job.check()
                .map(|()| Chunk::new(problem, &cuts, start..rows.min(start + len)))
        };
        Ok(Self {
            problem,
            limits: Limits::new(problem.options),
            chunks: (0..rows)
                .into_par_iter()
                .step_by(len)
                .map(load)
                .collect::<Result<_>>()?,
            units: Vec::new(),
            nodes: Vec::new(),
            first: 0,
            pairs: Vec::new(),
            histograms: Vec::new(),
            trees: Vec::new(),
        })
    }

    /// The histogram of each pair's smaller node: `width` bins for each feature.
    fn build_histograms(&self, units: Units) -> Vec<Vec<Sums>> {
        let (features, width) = (self.problem.bins.len(), self.problem.width());
        let listed: usize = self
            .chunks
            .iter()
            .map(|chunk| chunk.offsets[self.pairs.len()])
            .sum();
        let share = listed * self.problem.feature_blocks()
            / (TASKS_PER_THREAD * rayon::current_num_threads());
        let share = share.clamp(CHUNK_ROWS.start, (1 << COUNT_BITS) - CHUNK_ROWS.end - 1);
        let mut tasks = Vec::new();
        for pair in 0..self.pairs.len() {
            let (mut start, mut rows) = (0, 0);
            for (index, chunk) in self.chunks.iter().enumerate() {
                rows += chunk.offsets[pair + 1] - chunk.offsets[pair];
                if rows >= share || index + 1 == self.chunks.len() {
                    tasks.extend(
                        (0..self.problem.feature_blocks())
                            .map(|block| (pair, block, start..index + 1)),
                    );
                    (start, rows) = (index + 1, 0);
                }
            }
        }
        let histograms: Vec<_> = self.pairs.iter().map(|_| Mutex::new(Vec::new())).collect();
        let run = |(pair, block, chunks): &(usize, usize, Range<usize>)| {
            let (chunks, lanes) = (
                &self.chunks[chunks.clone()],
                LANES.min(features - block * LANES),
            );
            let add = |cells: &mut dyn Iterator<Item = Sums>| {
                let mut histogram = histograms[*pair].lock();
                histogram.resize(features * width, Sums::default());
                histogram[block * LANES * width..]
                    .iter_mut()
                    .zip(cells)
                    .for_each(|(sums, cell)| *sums += cell);
            };
            let unpack = |word: i64| (word & ((1 << COUNT_BITS) - 1), word >> COUNT_BITS);
            if self.problem.has_constant_hessian() {
                let one = i64::from(units.quantise([0.0, 1.0])[1]);
                let cells = accumulate::<1>(chunks, *pair, *block, lanes);
                let cells = cells
                    .iter()
                    .flat_map(|feature| &feature[..width])
                    .map(|cell| unpack(cell[0]));
                add(&mut cells.map(|(count, gradient)| Sums {
                    count,
                    gradient,
                    hessian: count * one,
                }));
            } else {
                let cells = accumulate::<2>(chunks, *pair, *block, lanes);
                let cells = cells
                    .iter()
                    .flat_map(|feature| &feature[..width])
                    .map(|cell| (unpack(cell[0]), cell[1]));
                add(&mut cells.map(|((count, hessian), gradient)| Sums {
                    count,
                    gradient,
                    hessian,
                }));
            }
        };
        tasks
            .par_iter()
            .with_min_len(self.grain(tasks.len()))
            .with_max_len(1)
            .for_each(run);
        histograms.into_iter().map(Mutex::into_inner).collect()
    }

    /// How many of so many steps a thread should take at once: all of them, if the problem is small.
    fn grain(&self, steps: usize) -> usize {
        if self.chunks.len() == 1 && self.problem.bins.len() <= LANES {
            steps.max(1)
        } else {
            1
        }
    }
}

impl Learner for CpuLearner<'_> {
    fn compute_gradients(&mut self) -> Result<()> {
        let options = self.problem.options;
        let widen = |a: [f32; 2], b: &[f32; 2]| [a[0].max(b[0].abs()), a[1].max(b[1])];
        let compute = |chunk: &mut Chunk| {
            gradients(
                options.objective,
                &chunk.labels,
                &chunk.weights,
                &chunk.scores,
                &mut chunk.slopes,
            );
            chunk
                .slopes
                .chunks(chunk.rows)
                .map(|slopes| slopes.iter().fold([0.0; 2], widen))
                .collect()
        };
        let largest: Vec<Vec<[f32; 2]>> = self.chunks.par_iter_mut().map(compute).collect();
        let units = |class| {
            Units::new(
                largest
                    .iter()
                    .map(|chunk| &chunk[class])
                    .fold([0.0; 2], widen),
                self.problem.is_fine,
            )
        };
        self.units = (0..options.num_class).map(units).collect();
        Ok(())
    }

    fn route(&mut self, class: usize, depth: usize) -> Result<()> {
        if depth == 0 {
            (self.first, self.pairs) = (
                0,
                vec![Pair {
                    parent: None,
                    smaller: 0,
                }],
            );
            self.chunks
                .par_iter_mut()
                .for_each(|chunk| chunk.start_tree(class, self.units[class]));
        } else if !self.pairs.is_empty() {
            // The pair of each node that is the smaller of one, and otherwise one past the last.
            let mut lists = vec![self.pairs.len() as u32; self.nodes.len()];
            for (index, pair) in self.pairs.iter().enumerate() {
                lists[self.first + 2 * index + pair.smaller] = index as u32;
            }
            let forks = Fork::all(&self.nodes, |node| lists[node]);
            let route =
                |spare: &mut _, chunk: &mut Chunk| chunk.route(&forks, self.pairs.len(), spare);
            self.chunks
                .par_iter_mut()
                .for_each_init(Default::default, route);
        }
        Ok(())
    }

    fn split(&mut self, class: usize, _: usize) -> Result<()> {
        if self.pairs.is_empty() {
            return Ok(());
        }
        let (units, width, grain) = (
            self.units[class],
            self.problem.width(),
            self.grain(2 * self.pairs.len()),
        );
        let (smaller, mut above) = (
            self.build_histograms(units),
            mem::take(&mut self.histograms),
        );
        let mut parent = |pair: &Pair| pair.parent.map(|parent| mem::take(&mut above[parent]));
        let families: Vec<_> = self
            .pairs
            .iter()
            .zip(smaller)
            .map(|(pair, own)| (pair.smaller, own, parent(pair)))
            .collect();
        let subtract = |(side, smaller, parent): (usize, Vec<Sums>, Option<Vec<Sums>>)| {
            let Some(mut larger) = parent else {
                return vec![smaller];
            };
            larger
                .iter_mut()
                .zip(&smaller)
                .for_each(|(sums, &part)| *sums = *sums - part);
            if side == 0 {
                vec![smaller, larger]
            } else {
                vec![larger, smaller]
            }
        };
        self.histograms = families
            .into_par_iter()
            .with_min_len(grain)
            .flat_map_iter(subtract)
            .collect();

        let best = |histogram: &Vec<Sums>| {
            let total = histogram[..width]
                .iter()
                .fold(Sums::default(), |total, &sums| total + sums);
            let judge = Judge {
                limits: &self.limits,
                units,
                total,
            };
            let features = self.problem.bins.par_iter().enumerate().with_min_len(LANES);
            let candidates = features.map(|(feature, bins)| {
                (
                    feature,
                    judge.best(
                        &histogram[feature * width..][..bins.count()],
                        bins.is_categorical,
                    ),
                )
            });
            let better = |a: (usize, Candidate), b: (usize, Candidate)| {
                if b.1.gain > a.1.gain { b } else { a }
            };
            (total, candidates.reduce(Default::default, better))
        };
        let choices: Vec<_> = self
            .histograms
            .par_iter()
            .with_min_len(grain)
            .map(best)
            .collect();
        if self.nodes.is_empty() {
            self.nodes
                .push(Node::leaf(choices[0].0, units, &self.limits));
        }
        let first = mem::replace(&mut self.first, self.nodes.len());
        self.pairs.clear();
        for (index, (total, (feature, best))) in choices
            .into_iter()
            .enumerate()
            .filter(|choice| choice.1.1.1.gain > 0.0)
        {
            let (feature, left) = (feature as u32, self.nodes.len() as u32);
            let node = &mut self.nodes[first + index];
            *node = Node {
                feature,
                left,
                left_bins: best.left_bins,
                gain: best.gain,
                ..*node
            };
            self.nodes.extend(
                [best.left, total - best.left].map(|sums| Node::leaf(sums, units, &self.limits)),
            );
            self.pairs.push(Pair {
                parent: Some(index),
                smaller: usize::from(2 * best.left.count > total.count),
            });
        }
        Ok(())
    }

    fn finish_tree(&mut self, class: usize) -> Result<()> {
        let nodes = mem::take(&mut self.nodes);
        let forks = Fork::all(&nodes, |_| 0);
        (self.chunks.par_iter_mut()).for_each(|chunk| chunk.finish_tree(class, &forks, &nodes));
        self.trees.push(nodes);
        Ok(())
    }

    fn take_trees(&mut self) -> Result<Vec<Vec<Node>>> {
        Ok(mem::take(&mut self.trees))
    }
}
