//! The local join on the CPU; `join.cu` is the GPU's.

use super::cpu::Cpu;
use super::shape::{ABSENT, hash};
use crate::Result;
use crate::distance::Metric;
use crate::neighbors::multiply;
use crate::primitives::prefetch;

/// The members that are tested against one other at a time.
const LANES: usize = 16;
/// A member is proposed the best that it lacks from each of this many shares of its team.
const SHARES: usize = 4;

/// One thread's room for a team.
pub(super) struct Team<'a> {
    engine: &'a Cpu<'a>,
    pub members: Vec<u32>,
    images: Vec<f32>,
    /// For each member, the distance of every member from it, `stride` apart.
    distances: Vec<f32>,
    /// For each word of a summary, every member's, `stride` apart.
    words: Vec<u32>,
    /// Where each member would be noted in a summary.
    probes: Vec<(usize, u32)>,
    stride: usize,
    proposals: Vec<(u32, u32, f32)>,
}

impl<'a> Team<'a> {
    pub fn new(engine: &'a Cpu<'a>) -> Self {
        let stride = engine.shape.team;
        Self {
            engine,
            members: Vec::new(),
            images: Vec::new(),
            distances: vec![0.0; stride * stride],
            words: vec![0; engine.shape.summary * stride],
            probes: Vec::new(),
            stride,
            proposals: Vec::new(),
        }
    }

    /// Compares the members, makes the proposals, and empties the team. Seeds propose every pair.
    pub fn join(&mut self, is_seed: bool) -> Result<()> {
        let (engine, shape, salt) = (self.engine, self.engine.shape, self.engine.salt());
        let summary = |member: u32| &engine.summaries[member as usize * shape.summary..];
        (self.members.iter()).for_each(|&member| prefetch(summary(member).as_ptr()));
        match engine.images.is_empty() {
            true => self.measure()?,
            false => self.multiply(),
        }
        self.words[..self.stride].fill(f32::NEG_INFINITY.to_bits());
        self.probes.clear();
        for (place, &member) in self.members.iter().enumerate() {
            let words = self.words.chunks_exact_mut(self.stride);
            (words.zip(summary(member))).for_each(|(words, &word)| words[place] = word);
            self.probes.push(shape.probe(hash(member, salt)));
        }
        choose(self, if is_seed { self.members.len() } else { SHARES });
        engine.propose(&self.proposals);
        self.proposals.clear();
        self.members.clear();
        Ok(())
    }

    fn measure(&mut self) -> Result<()> {
        let (metric, rows) = (self.engine.space.format.metric, &self.engine.rows);
        let values = Vec::from_iter(self.members.iter().map(|&member| rows.row(member as usize)));
        let distance = |from: usize, to: usize| -> Result<f32> {
            let distance = metric.distance(values[from], values[to])?;
            Ok((distance.unwrap_or(f64::INFINITY) as f32).min(f32::MAX))
        };
        for a in 0..values.len() {
            for b in 0..a {
                let there = distance(a, b)?;
                self.distances[b * self.stride + a] = there;
                self.distances[a * self.stride + b] = match metric {
                    Metric::Kl => distance(b, a)?,
                    _ => there,
                };
            }
        }
        Ok(())
    }

    /// Images are taken from the first member's, so that their norms are no larger than the team is.
    fn multiply(&mut self) {
        let (format, len) = (self.engine.space.format, self.members.len());
        let (dim, is_dot) = (format.dim, format.metric == Metric::Dot);
        self.images.resize(len * dim, 0.0);
        gather(
            &self.engine.images,
            &self.members,
            !is_dot,
            &mut self.images,
        );
        let distances = &mut self.distances[..len * self.stride];
        multiply(&self.images, &self.images, dim, distances);
        finish(distances, self.stride, is_dot);
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn gather(all: &[f32], members: &[u32], is_shifted: bool, images: &mut [f32]) {
    const AHEAD: usize = 4;
    let dim = images.len() / members.len();
    let image = |member: u32| &all[member as usize * dim..][..dim];
    let (origin, shift) = (image(members[0]), f32::from(is_shifted));
    for (place, to) in images.chunks_exact_mut(dim).enumerate() {
        if let Some(&later) = members.get(place + AHEAD) {
            (image(later).chunks(16)).for_each(|line| prefetch(line.as_ptr()));
        }
        for ((to, value), origin) in to.iter_mut().zip(image(members[place])).zip(origin) {
            *to = value - shift * origin;
        }
    }
}

/// Turns products into distances. They err upwards: one that rounding made too small would stay in its
/// list for good, while one that is too large is pushed out and found again.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn finish(products: &mut [f32], stride: usize, is_dot: bool) {
    const RAISED: f32 = 1.0 + 16.0 * f32::EPSILON;
    let mut norms = [0.0; 128];
    if !is_dot {
        let diagonal = products.iter().step_by(stride + 1);
        (norms.iter_mut().zip(diagonal)).for_each(|(norm, product)| *norm = RAISED * product);
    }
    for (products, own) in products.chunks_exact_mut(stride).zip(norms) {
        for (product, norm) in products.iter_mut().zip(&norms) {
            *product = own + norm - 2.0 * *product;
        }
    }
}

/// Proposes to each member the nearest of each share that beats its list and is not in it.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn choose(team: &mut Team<'_>, shares: usize) {
    let (len, runs) = (team.members.len(), team.stride / LANES);
    let distances = team.distances.as_chunks::<LANES>().0;
    let words = team.words.as_chunks::<LANES>().0;
    for (run, members) in team.members.chunks(LANES).enumerate() {
        for share in 0..shares {
            let (mut best, mut chosen) = (words[run].map(f32::from_bits), [ABSENT; LANES]);
            for place in (share..len).step_by(shares) {
                let ((word, bits), other) = (team.probes[place], team.members[place]);
                let (distances, words) = (distances[place * runs + run], words[word * runs + run]);
                for lane in 0..LANES {
                    let is_better = (distances[lane] < best[lane]) & (words[lane] & bits != bits);
                    best[lane] = if is_better {
                        distances[lane]
                    } else {
                        best[lane]
                    };
                    chosen[lane] = if is_better { other } else { chosen[lane] };
                }
            }
            let (best, chosen) = std::hint::black_box((best, chosen));
            let mut found = (0..LANES).fold(0u32, |found, lane| {
                found | u32::from(chosen[lane] != ABSENT) << lane
            });
            while found != 0 {
                let lane = found.trailing_zeros() as usize;
                (team.proposals).push((members[lane], chosen[lane], best[lane]));
                found &= found - 1;
            }
        }
    }
}
