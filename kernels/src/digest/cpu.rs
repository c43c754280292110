//! Grouping, cutting and answering on the CPU.

use std::ops::Range;

use rayon::prelude::*;

use super::Spec;
use super::cut::Cutter;
use super::store::{Plan, Reduced, Task};
use crate::Result;
use crate::device::Job;
use crate::primitives::group::{HostPiece, HostSlice, count_on_cpu, offsets_of, scatter_on_cpu};

/// Up to this many groups are scattered in one pass. More have too many places to write to, so
/// they first go into at most `BUCKETS` ranges of groups.
const DIRECT_GROUPS: usize = 2_048;
const BUCKETS: usize = 512;
/// Fewer rows than this are done sooner on one thread than handed out.
const PARALLEL_ROWS: usize = 100_000;

/// Does each group's task. Returns the results, and the rows that were kept, in order of group.
pub(super) fn reduce(
    job: &Job,
    spec: &Spec,
    pieces: Vec<HostPiece>,
    plan: &Plan,
) -> Result<(Reduced, Vec<HostPiece>)> {
    let layout = spec.layout();
    let rows = pieces.iter().map(|piece| piece.rows.len()).sum::<usize>() / layout.words();
    let spread = plan.groups > DIRECT_GROUPS || plan.is_last && plan.groups > 1;
    if !spread || rows < PARALLEL_ROWS {
        let slices: Vec<_> = pieces.iter().map(HostPiece::as_slice).collect();
        let (reduced, kept) = reduce_range(job, spec, &slices, 0..plan.groups, plan)?;
        return Ok((reduced, vec![kept]));
    }
    let shift = plan.groups.div_ceil(BUCKETS).next_power_of_two().ilog2();
    let buckets = plan.groups.div_ceil(1 << shift);
    let split = |piece: HostPiece| {
        job.check()
            .map(|()| piece.into_buckets(layout, shift, buckets))
    };
    let pieces: Vec<_> = pieces.into_par_iter().map(split).collect::<Result<_>>()?;
    let reduce_bucket = |bucket: usize| {
        let mut slices = Vec::with_capacity(pieces.len());
        for (piece, offsets) in &pieces {
            let (start, end) = (offsets[bucket], offsets[bucket + 1]);
            let rows = &piece.rows[start * layout.words()..end * layout.words()];
            slices.push((rows, &piece.ids[start..end]));
        }
        let groups = bucket << shift..plan.groups.min((bucket + 1) << shift);
        reduce_range(job, spec, &slices, groups, plan)
    };
    let each = (0..buckets).into_par_iter().with_max_len(1);
    let (parts, kept): (Vec<_>, Vec<_>) = each.map(reduce_bucket).collect::<Result<_>>()?;
    pieces.into_par_iter().for_each(drop);
    let mut reduced = Reduced::default();
    for part in parts {
        reduced.digests.extend(part.digests);
        reduced.answered.extend(part.answered);
        reduced.answers.extend(part.answers);
    }
    Ok((reduced, kept))
}

/// The rows of each group.
pub(super) fn count(spec: &Spec, pieces: &[HostPiece], groups: usize) -> Vec<usize> {
    let slices: Vec<_> = pieces.iter().map(HostPiece::as_slice).collect();
    count_on_cpu(spec.layout(), &slices, 0, groups)
}

fn reduce_range(
    job: &Job,
    spec: &Spec,
    slices: &[HostSlice],
    groups: Range<usize>,
    plan: &Plan,
) -> Result<(Reduced, HostPiece)> {
    let (layout, first) = (spec.layout(), groups.start as u32);
    let counts = count_on_cpu(layout, slices, first, groups.len());
    let offsets = offsets_of(&counts);
    let mut grouped = scatter_on_cpu(layout, slices, first, &offsets);
    let (mut reduced, mut kept) = (Reduced::default(), HostPiece::default());
    let mut cutter = Cutter::new(spec.domain, layout);
    for ((group, &count), start) in groups.zip(&counts).zip(offsets) {
        if count == 0 {
            continue;
        }
        job.check()?;
        let rows = &mut grouped[start * layout.words()..][..count * layout.words()];
        match (plan.task)(group, count) {
            Task::Keep => {
                kept.rows.extend_from_slice(rows);
                kept.ids.resize(kept.ids.len() + count, group as u32);
            }
            Task::Cut(cut) => {
                let digest = cutter.digest(rows, cut, spec.wants_centres());
                reduced.digests.push((group as u32, digest));
            }
            Task::Answer => {
                cutter.answer(rows, spec.fractions(), &mut reduced.answers);
                reduced.answered.push(group as u32);
            }
        }
    }
    Ok((reduced, kept))
}
