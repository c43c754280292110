//! The segments that a change leaves: rows deleted, rows added, and runs of small segments merged.

use std::sync::Arc;

use datafusion::arrow::array::{BooleanBufferBuilder, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion_cuda_kernels::device::Job;
use rayon::prelude::*;

use super::definition::Definition;
use super::factory::FORMAT;
use super::part::Part;
use super::snapshot::Member;

/// A segment takes in the next unless it is this many times as large. So the number of segments, and
/// the times that a row is rewritten, both grow with the logarithm of the rows.
const RATIO: usize = 4;
/// A segment of fewer rows always takes in the next.
const FEWEST_ROWS: usize = 64;
/// A search numbers the rows in 32 bits.
const MOST_ROWS: usize = 4_000_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Insert,
    /// Replaces all the rows of this version, and of no other.
    Overwrite(u64),
    Delete,
    Update,
}

pub(super) struct Change {
    pub kind: Kind,
    /// As [`row_id`] gives them, in order.
    pub removed: Vec<u64>,
    pub added: Vec<RecordBatch>,
}

pub(super) fn row_id(part: &Part, row: usize) -> u64 {
    u64::from(part.serial) << 32 | row as u64
}

/// Rows that are to be one segment. Merging only neighbours keeps the rows in their order.
#[derive(Default)]
struct Run {
    members: Vec<Member>,
    /// These follow the members' rows.
    added: Vec<RecordBatch>,
    rows: usize,
}

impl Change {
    /// The members after the change, and how many rows it affects.
    pub fn apply(
        &self,
        job: &Job,
        definition: &Definition,
        version: u64,
        members: &[Member],
    ) -> Result<(Vec<Member>, usize)> {
        let mut members = match self.kind {
            Kind::Overwrite(read) if read != version => return conflict(definition),
            Kind::Overwrite(_) => Vec::new(),
            _ => members.to_vec(),
        };
        let (found, deleted) = self.delete(&mut members);
        // A row that another writer has deleted since needs no deleting, but must not come back.
        if found < self.removed.len() || (self.kind == Kind::Update && deleted < found) {
            return conflict(definition);
        }
        let added: usize = self.added.iter().map(RecordBatch::num_rows).sum();
        let rows = added
            + members
                .iter()
                .map(|member| member.part.len())
                .sum::<usize>();
        if rows > MOST_ROWS {
            return exec_err!("{FORMAT} takes at most {MOST_ROWS} rows, but there would be {rows}");
        }

        let most = definition.properties.segment_rows;
        let kept = members
            .into_iter()
            .filter(|member| member.live_rows > 0)
            .map(|member| Run {
                rows: member.live_rows,
                members: vec![member],
                added: Vec::new(),
            });
        let mut runs: Vec<Run> = Vec::new();
        for mut run in kept.chain(split(&self.added, most)) {
            let takes_in = |last: &Run, rows: usize| {
                last.rows + rows <= most && last.rows < FEWEST_ROWS.max(RATIO * rows)
            };
            while let Some(mut last) = runs.pop_if(|last| takes_in(last, run.rows)) {
                last.members.append(&mut run.members);
                last.added.append(&mut run.added);
                last.rows += run.rows;
                run = last;
            }
            runs.push(run);
        }
        let members = runs
            .into_iter()
            .map(|run| run.member(job, definition))
            .collect::<Result<Vec<_>>>()?;
        let mut dims = members
            .iter()
            .filter_map(|member| member.part.segment.info().dim);
        if let Some(dim) = dims.next()
            && let Some(other) = dims.find(|&other| other != dim)
        {
            return exec_err!(
                "{FORMAT}: vectors must have the same length, but one has {other} values and another has {dim}"
            );
        }
        Ok((members, added.max(deleted)))
    }

    /// Returns how many of the rows were found, and how many of those were live.
    fn delete(&self, members: &mut [Member]) -> (usize, usize) {
        let (mut found, mut deleted) = (0, 0);
        for member in members {
            let [first, end] = [0, member.part.len()].map(|row| row_id(&member.part, row));
            let place = |id| self.removed.partition_point(|&other| other < id);
            let ids = &self.removed[place(first)..place(end)];
            if ids.is_empty() {
                continue;
            }
            let mut live = BooleanBufferBuilder::new(member.part.len());
            match &member.live {
                Some(before) => live.append_buffer(before),
                None => live.append_n(member.part.len(), true),
            }
            ids.iter()
                .for_each(|id| live.set_bit((id - first) as usize, false));
            let after = Member::new(Arc::clone(&member.part), Some(live.finish()));
            (found, deleted) = (
                found + ids.len(),
                deleted + member.live_rows - after.live_rows,
            );
            *member = Member {
                stored: member.stored.take(),
                ..after
            };
        }
        (found, deleted)
    }
}

impl Run {
    /// A segment stays as it is until a third of its rows are deleted.
    fn member(self, job: &Job, definition: &Definition) -> Result<Member> {
        if let ([member], []) = (&self.members[..], &self.added[..])
            && 3 * member.live_rows > 2 * member.part.len()
        {
            return Ok(member.clone());
        }
        let batches = Vec::from_iter(self.members.iter().flat_map(Member::batches));
        let live_rows = |(batch, _, live): (&RecordBatch, _, _)| match live {
            Some(live) => Ok(filter_record_batch(batch, &live)?),
            None => Ok(batch.clone()),
        };
        let mut batches = batches
            .into_par_iter()
            .map(live_rows)
            .collect::<Result<Vec<_>>>()?;
        batches.extend(self.added);
        Ok(Member::new(
            Arc::new(Part::build(job, definition, batches)?),
            None,
        ))
    }
}

/// The rows in runs of `most`; the last may be shorter.
fn split(batches: &[RecordBatch], most: usize) -> Vec<Run> {
    let mut runs = vec![Run::default()];
    for batch in batches {
        let mut start = 0;
        while start < batch.num_rows() {
            match runs.last_mut().filter(|run| run.rows < most) {
                Some(run) => {
                    let len = (most - run.rows).min(batch.num_rows() - start);
                    run.added.push(batch.slice(start, len));
                    (run.rows, start) = (run.rows + len, start + len);
                }
                None => runs.push(Run::default()),
            }
        }
    }
    runs.retain(|run| run.rows > 0);
    runs
}

pub(super) fn conflict<T>(definition: &Definition) -> Result<T> {
    exec_err!(
        "another writer changed the index in {} while this statement ran, so it changed nothing: run it again",
        definition.location
    )
}
