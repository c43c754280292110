//! Several digests into one.
//!
//! The sources' knots, each weighted with half the gaps beside it, are cut like any weighted rows.
//! That only picks the new knots. Their counts are then the sums of the sources' own counts at
//! those keys, each evaluated directly, so the order of the sources cannot matter.

use std::time::Duration;

use rayon::prelude::*;

use super::cut::{Cut, Cutter};
use super::domain::{Key, write_key};
use super::knots::{Knot, MIDDLE, spread};
use super::{Digest, gpu};
use crate::Result;
use crate::device::Job;
use crate::primitives::rows::Layout;

/// Fewer knots than this are merged sooner on one thread than handed out.
const PARALLEL_KNOTS: usize = 50_000;
/// From this many knots the GPU is sooner, copies included, by about this much for each.
const GPU_KNOTS: usize = 400_000;
const SAVING_PER_KNOT: Duration = Duration::from_nanos(3);

/// The digests of one group, and how their sum is to be cut.
pub struct Merge {
    pub(super) sources: Vec<Digest>,
    pub(super) cut: Cut,
}

impl Merge {
    /// The result is `fineness` times finer than the largest source's centroids.
    pub fn new(mut sources: Vec<Digest>, fineness: u32) -> Self {
        // Centres are sums of floats, which need a fixed order.
        sources.sort_unstable();
        let centroids = sources.iter().map(Digest::centroids).max().unwrap_or(0);
        let resolution = centroids * fineness;
        let cut = Cut {
            centroids,
            resolution,
        };
        Self { sources, cut }
    }

    pub(super) fn knots(&self) -> usize {
        self.sources.iter().map(Digest::len).sum()
    }

    fn is_done(&self) -> bool {
        self.sources.len() == 1 && self.knots() <= self.cut.resolution as usize + 1
    }

    pub(super) fn on_cpu(&self, centres: bool) -> Digest {
        if self.is_done() {
            return self.sources[0].clone();
        }
        let domain = self.sources[0].domain;
        let layout = Layout::new(domain.words(), 1);
        let mut points = Vec::with_capacity(self.knots() * layout.words());
        for source in &self.sources {
            let mut before = 0;
            for (index, knot) in source.knots().enumerate() {
                let after = source.gap(index);
                write_key(knot.key, domain.words(), &mut points);
                points.push(before / 2 + (knot.upto - knot.below) + after.div_ceil(2));
                before = after;
            }
        }
        layout.merge_runs(&mut points);
        let chosen = Cutter::new(domain, layout).digest(&[&points], self.cut, false);
        let keys = chosen.knots().map(|knot| knot.key);
        let sources: Vec<_> = self.sources.iter().collect();
        sum_at(keys, &sources, self.cut.centroids, centres)
    }
}

/// The sum of the sources, with knots at `keys`. These ascend, are knots of the sources, and
/// include the least and the greatest.
pub(super) fn sum_at(
    keys: impl IntoIterator<Item = Key>,
    sources: &[&Digest],
    centroids: u32,
    centres: bool,
) -> Digest {
    let uncounted = |key| Knot {
        key,
        below: 0,
        upto: 0,
        centre: 0.0,
    };
    let mut knots: Vec<Knot> = keys.into_iter().map(uncounted).collect();
    for source in sources {
        add_counts(source, &mut knots);
        if centres {
            add_moments(source, &mut knots);
        }
    }
    let mut sum = Digest::empty(sources[0].domain, centroids, knots.len());
    for (index, &knot) in knots.iter().enumerate() {
        let gap = knots
            .get(index + 1)
            .map_or(0, |next| next.below - knot.upto);
        let centre = match centres && gap > 0 {
            true => (knot.centre / gap as f64).clamp(0.0, 1.0),
            false => MIDDLE,
        };
        sum.push(Knot { centre, ..knot });
    }
    sum
}

/// The result of each merge, and how many of them the GPU did.
pub(super) fn merge_all(
    job: &Job,
    merges: Vec<Merge>,
    centres: bool,
) -> Result<(Vec<Digest>, usize)> {
    let work: Vec<&Merge> = merges.iter().filter(|merge| !merge.is_done()).collect();
    let knots: usize = work.iter().map(|merge| merge.knots()).sum();
    let saving =
        SAVING_PER_KNOT * u32::try_from(knots).unwrap_or(u32::MAX) * u32::from(knots >= GPU_KNOTS);
    let mut by_gpu = None;
    if !work.is_empty()
        && let Some(stream) = job.place(saving)?
    {
        by_gpu = job.or_cpu(gpu::merge(&stream, &work, centres))?;
    }
    let on_gpu = by_gpu.as_ref().map_or(0, Vec::len);
    let on_cpu = |merge: &&Merge| job.check().map(|()| merge.on_cpu(centres));
    let results = match by_gpu {
        Some(results) => results,
        None if knots < PARALLEL_KNOTS => work.iter().map(on_cpu).collect::<Result<_>>()?,
        None => work.par_iter().map(on_cpu).collect::<Result<_>>()?,
    };
    let mut results = results.into_iter();
    let result = |mut merge: Merge| match merge.is_done() {
        true => merge.sources.pop(),
        false => results.next(),
    };
    Ok((merges.into_iter().filter_map(result).collect(), on_gpu))
}

/// Adds the source's rows below and up to each knot.
fn add_counts(source: &Digest, mut knots: &mut [Knot]) {
    let mut previous: Option<Knot> = None;
    for next in source.knots() {
        while let [knot, ..] = knots
            && knot.key <= next.key
        {
            let (below, upto) = match previous {
                _ if knot.key == next.key => (next.below, next.upto),
                Some(last) if last.upto < next.below => {
                    let fraction = source.domain.fraction(last.key, next.key, knot.key);
                    let rows = last.upto + spread(next.below - last.upto, fraction);
                    (rows, rows)
                }
                _ => (next.below, next.below),
            };
            knot.below += below;
            knot.upto += upto;
            knots = &mut knots[1..];
        }
        previous = Some(next);
    }
    let count = source.count();
    for knot in knots {
        knot.below += count;
        knot.upto += count;
    }
}

/// Adds to each knot's `centre` the sum of the fractions at which the source's rows lie in its gap.
fn add_moments(source: &Digest, knots: &mut [Knot]) {
    let (domain, len, mut first) = (source.domain, source.len(), 0);
    for index in 1..knots.len() {
        let (low, high) = (knots[index - 1].key, knots[index].key);
        while first + 1 < len && source.key(first + 1) <= low {
            first += 1;
        }
        let mut moment = 0.0;
        for at in (first..len).take_while(|&at| source.key(at) < high) {
            let (knot, gap) = (source.knot(at), source.gap(at));
            let start = if knot.key > low {
                domain.fraction(low, high, knot.key)
            } else {
                0.0
            };
            moment += (knot.upto - knot.below) as f64 * start;
            if gap > 0 {
                let next = source.key(at + 1);
                let upto = |key| spread(gap, domain.fraction(knot.key, next, key));
                let skipped = if knot.key < low { upto(low) } else { 0 };
                let (taken, end) = match next > high {
                    true => (upto(high), 1.0),
                    false => (gap, domain.fraction(low, high, next)),
                };
                moment += (taken - skipped) as f64 * (start + knot.centre * (end - start));
            }
        }
        knots[index - 1].centre += moment;
    }
}

impl Digest {
    /// The sum of digests of one domain, on the CPU. None if there are none.
    pub fn merge(sources: Vec<Self>) -> Result<Option<Self>> {
        let mut counts = sources.iter().map(Self::count);
        let count = counts.try_fold(0, super::spec::add_weight)?;
        Ok((count > 0).then(|| Merge::new(sources, 1).on_cpu(true)))
    }
}
