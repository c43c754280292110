//! Centres on the CPU: finding the nearest, and k-means.

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::panels::{PADDING, Panels};
use crate::Result;
use crate::device::Job;
use crate::index::kmeans::{CROWDED, DRAWS, Kmeans, NUDGE, STARVED, Trained, balances, draw};
use crate::index::layout::{Layout, NONE, sizes};
use crate::neighbors::Rows;
use crate::neighbors::bound::Frame;
use crate::neighbors::sieve::{LANES, next_passing, round};
use crate::vectors::Values;

/// Together these cost about as much as assigning every row.
const SAMPLE_PER_CENTRE: usize = 40;
const ROUNDS: u32 = 7;
/// The queries whose scores for every centre stay in a core's own cache.
pub(super) const BLOCK_QUERIES: usize = 48;

/// Rounds rows as the GPU's operands are.
#[derive(Default)]
pub(super) struct Rounder {
    image: Vec<f64>,
    single: Vec<f32>,
}

impl Rounder {
    /// Writes a valid row's place in the frame and returns its squared norm. An outlier has none, and its
    /// values that are too large for a half become zero, as a query's do.
    pub fn place(&mut self, frame: &Frame, row: Values<'_>, halves: &mut [f16]) -> Option<f32> {
        self.image.resize(row.len(), 0.0);
        self.single.resize(row.len(), 0.0);
        frame.embed(row, &mut self.image);
        let exact = round(&self.image, &frame.centre, frame.scale, &mut self.single);
        halves.convert_from_f32_slice(&self.single);
        halves.convert_to_f32_slice(&mut self.single);
        let squared = exact
            .map(|_| squared_norm(&self.single))
            .filter(|squared| squared.is_finite());
        if squared.is_none() {
            (halves.iter_mut().filter(|half| !half.is_finite())).for_each(|half| *half = f16::ZERO);
        }
        squared
    }
}

fn squared_norm(values: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    for chunk in values.chunks(16) {
        sums.iter_mut()
            .zip(chunk)
            .for_each(|(sum, value)| *sum += value * value);
    }
    sums.iter().sum()
}

pub(super) fn panels_of(
    job: &Job,
    centres: &[f16],
    dim: usize,
    bias: impl Fn(usize) -> f32 + Sync,
) -> Result<Panels> {
    Panels::new(job, dim, centres.len() / dim, |(), centre, values| {
        values.copy_from_slice(&centres[centre * dim..][..dim]);
        bias(centre)
    })
}

/// The scores of a block of queries for every centre.
#[derive(Default)]
pub(super) struct Scores {
    rounded: Vec<f32>,
    products: Vec<f32>,
    /// A score that is lower for a nearer centre, above the centre.
    keys: Vec<u64>,
}

impl Scores {
    /// Scores queries that lie end to end. A value too large for a half reads as zero, as on the GPU.
    pub fn compute(&mut self, centres: &Panels, queries: &[f16], dim: usize) {
        self.rounded.resize(queries.len(), 0.0);
        queries.convert_to_f32_slice(&mut self.rounded);
        self.rounded
            .iter_mut()
            .for_each(|value| *value = if value.is_finite() { *value } else { 0.0 });
        self.products
            .resize(queries.len() / dim * centres.biases.len(), 0.0);
        centres.multiply(
            &Vec::from_iter(self.rounded.chunks(dim)),
            centres.columns(),
            &mut self.products,
        );
    }

    /// A query's `depth` nearest centres, in any order. The lower centre wins a tie.
    pub fn nearest(
        &mut self,
        centres: &Panels,
        query: usize,
        weight: f32,
        depth: usize,
    ) -> impl Iterator<Item = u32> {
        self.select(centres, query, weight, depth);
        self.keys.iter().map(|&key| key as u32)
    }

    /// As [`Self::nearest`], for all `count` centres and in order.
    pub fn sorted(
        &mut self,
        centres: &Panels,
        query: usize,
        weight: f32,
        count: usize,
    ) -> impl Iterator<Item = u32> {
        self.select(centres, query, weight, count);
        self.keys.sort_unstable();
        self.keys.iter().map(|&key| key as u32)
    }

    fn score(&self, centres: &Panels, query: usize, weight: f32, centre: usize) -> f32 {
        self.products[query * centres.biases.len() + centre] + weight * centres.biases[centre]
    }

    fn select(&mut self, centres: &Panels, query: usize, weight: f32, depth: usize) {
        let biases = &centres.biases;
        let products = &self.products[query * biases.len()..][..biases.len()];
        // At least `depth` scores reach the depth-th best of the lanes' own best, and few more.
        let mut bests = lane_bests(products, biases, weight);
        let threshold = match depth {
            1 => bests.into_iter().fold(f32::NEG_INFINITY, f32::max),
            ..PADDING => {
                *bests
                    .select_nth_unstable_by(depth - 1, |a, b| b.total_cmp(a))
                    .1
            }
            _ => f32::NEG_INFINITY,
        };
        self.keys.clear();
        let mut next = 0;
        while let Some((start, mut passed)) =
            next_passing(products, biases, weight, threshold, next)
        {
            while passed != 0 {
                let centre = start + passed.trailing_zeros() as usize;
                passed &= passed - 1;
                let bits = (products[centre] + weight * biases[centre] + 0.0).to_bits();
                let key = if bits >> 31 == 1 {
                    bits
                } else {
                    bits ^ (u32::MAX >> 1)
                };
                self.keys.push(u64::from(key) << 32 | centre as u64);
            }
            next = start + LANES;
        }
        if self.keys.len() > depth {
            self.keys.select_nth_unstable(depth);
            self.keys.truncate(depth);
        }
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn lane_bests(products: &[f32], biases: &[f32], weight: f32) -> [f32; PADDING] {
    let mut bests = [f32::NEG_INFINITY; PADDING];
    for (products, biases) in products
        .as_chunks::<PADDING>()
        .0
        .iter()
        .zip(biases.as_chunks::<PADDING>().0)
    {
        for lane in 0..PADDING {
            let score = products[lane] + weight * biases[lane];
            bests[lane] = if score > bests[lane] {
                score
            } else {
                bests[lane]
            };
        }
    }
    bests
}

pub(crate) fn train(
    job: &Job,
    frame: &Frame,
    rows: &Rows<'_>,
    kmeans: Kmeans<'_>,
) -> Result<Trained> {
    let dim = frame.centre.len();
    let place = |rounder: &mut Rounder, picks: &[u32], halves: &mut [f16]| {
        for (&row, halves) in picks.iter().zip(halves.chunks_mut(dim)) {
            rounder.place(frame, rows.row(row as usize), halves);
        }
    };
    let picks = kmeans.sample(kmeans.clusters * SAMPLE_PER_CENTRE);
    let mut sample = vec![f16::ZERO; picks.len() * dim];
    let blocks = picks
        .par_chunks(BLOCK_QUERIES)
        .zip(sample.par_chunks_mut(BLOCK_QUERIES * dim));
    blocks.for_each_init(Rounder::default, |rounder, (picks, halves)| {
        place(rounder, picks, halves)
    });

    let mut centres = sample[..kmeans.clusters * dim].to_vec();
    for round in 1..=ROUNDS {
        let copy = |_: &mut Rounder, first: usize, halves: &mut [f16]| {
            halves.copy_from_slice(&sample[first * dim..][..halves.len()])
        };
        let (homes, _) = assign(job, &centres, dim, picks.len(), copy)?;
        update(&sample, &homes, round, &mut centres);
    }
    let (homes, squares) = assign(
        job,
        &centres,
        dim,
        kmeans.rows.len(),
        |rounder, first, halves| place(rounder, &kmeans.rows[first..], halves),
    )?;
    Ok(Trained {
        centres,
        homes,
        squares,
    })
}

/// The nearest centre of each of `count` rows, which `write(rounder, first, halves)` gives, and its squared distance.
fn assign(
    job: &Job,
    centres: &[f16],
    dim: usize,
    count: usize,
    write: impl Fn(&mut Rounder, usize, &mut [f16]) + Sync,
) -> Result<(Vec<u32>, Vec<f32>)> {
    let panels = panels_of(job, centres, dim, |centre| {
        -0.5 * squared_norm(&centres[centre * dim..][..dim].to_f32_vec())
    })?;
    let (mut homes, mut squares) = (vec![0; count], vec![0.0; count]);
    let blocks = homes
        .par_chunks_mut(BLOCK_QUERIES)
        .zip(squares.par_chunks_mut(BLOCK_QUERIES))
        .enumerate();
    let start = <(Rounder, Scores, Vec<f16>)>::default;
    blocks.try_for_each_init(
        start,
        |(rounder, scores, halves), (block, (homes, squares))| {
            halves.resize(homes.len() * dim, f16::ZERO);
            write(rounder, block * BLOCK_QUERIES, halves);
            scores.compute(&panels, halves, dim);
            for (row, (home, square)) in homes.iter_mut().zip(squares).enumerate() {
                *home = scores.nearest(&panels, row, 1.0, 1).next().unwrap_or(0);
                *square = squared_norm(&scores.rounded[row * dim..][..dim])
                    - 2.0 * scores.score(&panels, row, 1.0, *home as usize);
            }
            job.check()
        },
    )?;
    Ok((homes, squares))
}

fn update(sample: &[f16], homes: &[u32], round: u32, centres: &mut [f16]) {
    let dim = sample.len() / homes.len();
    let count = centres.len() / dim;
    let (layout, sizes) = (Layout::of_homes(homes, count), sizes(homes, count));
    let mean_size = homes.len() as f32 / count as f32;
    let row_of =
        |row: usize, values: &mut [f32]| sample[row * dim..][..dim].convert_to_f32_slice(values);
    centres
        .par_chunks_mut(dim)
        .enumerate()
        .for_each(|(centre, halves)| {
            let is_starved = sizes[centre] == 0
                || (balances(round, ROUNDS) && (sizes[centre] as f32) < STARVED * mean_size);
            let mut draws = (0..DRAWS).map(|attempt| draw(centre, round, attempt, homes.len()));
            let is_crowded =
                |&row: &usize| sizes[homes[row] as usize] as f32 >= CROWDED * mean_size;
            let towards = is_starved
                .then(|| draws.clone().find(is_crowded).or(draws.next_back()))
                .flatten();
            let donor = towards.map_or(centre, |row| homes[row] as usize);
            let (mut mean, mut values) = (vec![0.0; dim], vec![0.0; dim]);
            for &row in layout.rows[layout.columns(donor)]
                .iter()
                .filter(|&&row| row != NONE)
            {
                row_of(row as usize, &mut values);
                mean.iter_mut()
                    .zip(&values)
                    .for_each(|(sum, value)| *sum += value);
            }
            mean.iter_mut().for_each(|sum| *sum /= sizes[donor] as f32);
            if let Some(row) = towards {
                row_of(row, &mut values);
                mean.iter_mut()
                    .zip(&values)
                    .for_each(|(mean, value)| *mean += NUDGE * (value - *mean));
            }
            halves.convert_from_f32_slice(&mean);
        });
}
