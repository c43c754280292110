//! Grouping, cutting and answering on the CPU.

use rayon::prelude::*;

use super::Spec;
use super::cut::Cutter;
use super::store::{Plan, Reduced, Task};
use crate::Result;
use crate::device::Job;
use crate::primitives::buckets::{HostPiece, LooseRows, bucket_shift, for_each_group};

/// Fewer words than this are done sooner on one thread than handed out.
const PARALLEL_WORDS: usize = 50_000;
/// Threads take buckets in about this many runs each, and reuse their memory within a run.
const RUNS_PER_THREAD: usize = 4;

/// Does each group's task. Returns the results, and the rows that were kept, in order of group.
pub(super) fn reduce(
    job: &Job,
    spec: &Spec,
    pieces: &[HostPiece],
    plan: &Plan,
) -> Result<(Reduced, LooseRows)> {
    let (layout, shift) = (spec.layout(), bucket_shift(plan.groups));
    let reduce_run = |buckets: &[usize]| {
        let (mut reduced, mut kept) = (Reduced::default(), LooseRows::default());
        let (mut cutter, mut spare) = (Cutter::new(spec.domain, layout), Vec::new());
        let mut visit = |group: usize, parts: &[&[u64]]| {
            let count = parts.iter().map(|part| part.len()).sum::<usize>() / layout.words();
            match (plan.task)(group, count) {
                Task::Keep => {
                    parts
                        .iter()
                        .for_each(|part| kept.rows.extend_from_slice(part));
                    kept.ids.resize(kept.ids.len() + count, group as u32);
                }
                Task::Cut(cut) => {
                    let digest = cutter.digest(parts, cut, spec.wants_centres());
                    reduced.digests.push((group as u32, digest));
                }
                Task::Answer => {
                    cutter.answer(parts, spec.fractions(), &mut reduced.answers);
                    reduced.answered.push(group as u32);
                }
            }
            job.check()
        };
        for bucket in buckets {
            let groups = bucket << shift..plan.groups.min((bucket + 1) << shift);
            for_each_group(layout, pieces, &groups, &mut spare, &mut visit)?;
        }
        Ok((reduced, kept))
    };
    let buckets: Vec<usize> = (0..plan.groups.div_ceil(1 << shift)).collect();
    let words: usize = pieces.iter().map(|piece| piece.words().len()).sum();
    if !plan.is_last || buckets.len() < 2 || words < PARALLEL_WORDS {
        return reduce_run(&buckets);
    }
    let run = buckets
        .len()
        .div_ceil(RUNS_PER_THREAD * rayon::current_num_threads());
    let runs: Vec<_> = buckets
        .par_chunks(run)
        .with_max_len(1)
        .map(reduce_run)
        .collect::<Result<_>>()?;
    let (mut reduced, mut kept) = (Reduced::default(), LooseRows::default());
    for (part, rest) in runs {
        reduced.digests.extend(part.digests);
        reduced.answered.extend(part.answered);
        reduced.answers.extend(part.answers);
        kept.rows.extend(rest.rows);
        kept.ids.extend(rest.ids);
    }
    Ok((reduced, kept))
}
