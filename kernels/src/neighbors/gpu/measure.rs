//! The double-precision step that every answer passes through: a scan's candidates, or whole runs of
//! rows, are measured, and the best of each list go to the host.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::{Block, Gpu, QUERY_THREADS, lanes, source};
use crate::Result;
use crate::device::{DevicePtr, Launch, Program, Source};
use crate::distance::Metric;
use crate::neighbors::{Match, pieces};
use crate::vectors::Element;

static SOURCE: Source = source("neighbors_measure", include_str!("measure.cu"));

/// Runs are cut so that there are about this many lists, which fills a GPU twice.
const LISTS: usize = 4096;
const LIST_ROWS: Range<usize> = 512..1 << 16;
/// The matches that a thread fetches at a time.
const STRETCH: usize = 1 << 15;

pub(super) fn program(metric: Metric, [left, right]: [Element; 2], dim: usize) -> Program {
    Program::new(&SOURCE)
        .define("METRIC", metric.cuda_type())
        .define("LEFT", left.cuda_type())
        .define("RIGHT", right.cuda_type())
        .define("ROW_LANES", lanes(dim))
}

/// The struct of `measure.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct List {
    limit: f64,
    query: u32,
    first: u32,
    count: u32,
    scratch: u32,
}

impl List {
    pub fn new(query: u32, range: Range<usize>) -> Self {
        Self {
            query,
            first: range.start as u32,
            count: range.len() as u32,
            ..Self::zeroed()
        }
    }
}

/// The struct of `measure.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Measuring {
    queries: DevicePtr,
    rows: DevicePtr,
    valid: DevicePtr,
    candidates: [DevicePtr; 2],
    p: f64,
    first_row: u64,
    dim: u32,
    k: u32,
}

impl Gpu<'_> {
    /// Measures each query against every row of its run.
    pub(super) fn measure_runs(&self, block: &Block, runs: &[(u32, Range<usize>)]) -> Result<()> {
        let pairs: usize = runs.iter().map(|(_, rows)| rows.len()).sum();
        let len = (pairs / LISTS)
            .clamp(LIST_ROWS.start, LIST_ROWS.end)
            .min(self.most_pairs());
        let lists = runs.iter().flat_map(|(query, rows)| {
            pieces(rows.start - block.first..rows.end - block.first, len)
                .map(|rows| List::new(*query, rows))
        });
        self.measure(block, lists, [DevicePtr::default(); 2])
    }

    /// `candidates` are the entries that the lists index and the picks of their columns, or both null
    /// if the lists index rows.
    pub(super) fn measure(
        &self,
        block: &Block,
        lists: impl Iterator<Item = List>,
        candidates: [DevicePtr; 2],
    ) -> Result<()> {
        let (mut lists, most_pairs) = (lists.peekable(), self.most_pairs());
        while lists.peek().is_some() && !self.batch.best.is_crowded() {
            let (mut launched, mut pairs) = (Vec::new(), 0);
            while let Some(list) =
                lists.next_if(|list| pairs == 0 || pairs + list.count as usize <= most_pairs)
            {
                launched.push(List {
                    limit: self.batch.best.limit(list.query as usize),
                    scratch: pairs as u32,
                    ..list
                });
                // The list itself, and its span, take the room of two pairs at most.
                pairs += list.count as usize + 2;
            }
            self.launch_measure(block, &launched, pairs, candidates)?;
        }
        Ok(())
    }

    /// Each pair of a launch needs scratch, and may be a match.
    fn most_pairs(&self) -> usize {
        (self.scratch_bytes() / (2 * size_of::<Match>())).max(1)
    }

    fn launch_measure(
        &self,
        block: &Block,
        lists: &[List],
        pairs: usize,
        candidates: [DevicePtr; 2],
    ) -> Result<()> {
        let (stream, search, dim) = (self.stream, self.batch.search, self.batch.dim);
        // Selecting costs more than sending a few rows too many.
        let most = (search.k + search.k / 32 + 4).min(u32::MAX as usize) as u32;
        let matches =
            stream.alloc::<Match>(lists.iter().map(|list| list.count.min(most) as usize).sum())?;
        let (scratch, spans) = (
            stream.alloc::<Match>(pairs)?,
            stream.zeros::<[u32; 2]>(1 + lists.len())?,
        );
        let job = Measuring {
            queries: self.queries.values.at(0),
            rows: block.values.at(0),
            valid: block.valid.at(0),
            candidates,
            p: search.metric.p().unwrap_or(0.0),
            first_row: block.first as u64,
            dim: dim as u32,
            k: search.k as u32,
        };
        let kernel = stream.kernel(
            &program(search.metric, [self.queries.element, block.element], dim),
            "measure",
        )?;
        let launch = Launch::new(lists.len(), QUERY_THREADS);
        // SAFETY: the lists lie within the rows or the candidates, each has its own scratch, and none
        // keeps more than `most` matches.
        unsafe {
            stream.launch(
                kernel,
                launch,
                &[
                    &job,
                    &stream.upload(lists)?,
                    &most,
                    &scratch,
                    &matches,
                    &spans,
                ],
            )
        }?;

        let spans = stream.download(&spans)?;
        let answer = |(list, &[start, len]): (&List, &[u32; 2])| {
            (start as usize, len as usize, list.query as usize)
        };
        let mut answers: Vec<_> = lists
            .iter()
            .zip(&spans[1..])
            .map(answer)
            .filter(|answer| answer.1 > 0)
            .collect();
        answers.sort_unstable();

        // Each thread fetches a stretch at a time, into memory that stays in its cache.
        let stretches: Vec<_> = answers
            .chunk_by(|a, b| a.0 / STRETCH == b.0 / STRETCH)
            .collect();
        let best = &self.batch.best;
        stretches
            .into_par_iter()
            .try_for_each_init(Vec::new, |fetched, stretch| {
                let first = stretch[0].0;
                fetched.resize(stretch.iter().map(|answer| answer.1).sum(), Match::zeroed());
                stream
                    .job()
                    .stream()?
                    .download_into(&matches, first, fetched)?;
                for &(start, len, query) in stretch {
                    best.offer(query, &fetched[start - first..][..len]);
                    // Cutting the list now spares the next piece from doing it on one thread.
                    best.limit(query);
                }
                Ok(())
            })
    }
}
