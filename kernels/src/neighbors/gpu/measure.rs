//! The double-precision step that every answer passes through: a scan's candidates, or whole runs of
//! rows, are measured, and the best of each list go to the host.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::{Block, Gpu, QUERY_THREADS, lanes, source};
use crate::Result;
use crate::device::{Buffer, DevicePtr, Launch, Program, Source};
use crate::distance::Metric;
use crate::neighbors::{Match, pieces};
use crate::primitives::rows::Layout;
use crate::primitives::sort::{Segments, sort_segments};
use crate::vectors::Element;

static SOURCE: Source = source("neighbors_measure", include_str!("measure.cu"));

/// Runs are cut so that there are about this many lists, which fills a GPU twice.
const LISTS: usize = 4096;
const LIST_ROWS: Range<usize> = 512..1 << 16;
/// The matches that a thread fetches at a time. With one more list, they should still fit a slab.
const STRETCH: u32 = 125_000;
/// On the device a match is its distance as an ordered key, and its row.
const MATCH: Layout = Layout::new(1, 1);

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
        block.wait(self.stream, block.rows.len())?;
        let pairs: usize = runs.iter().map(|(_, rows)| rows.len()).sum();
        let len = (pairs / LISTS)
            .clamp(LIST_ROWS.start, LIST_ROWS.end)
            .min(self.most_pairs());
        let lists = runs.iter().flat_map(|(query, rows)| {
            pieces(
                rows.start - block.rows.start..rows.end - block.rows.start,
                len,
            )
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

    /// Each pair of a launch needs scratch, and may be a match, which needs room to be sorted.
    fn most_pairs(&self) -> usize {
        (self.scratch_bytes() / (3 * size_of::<Match>())).max(1)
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
        let kept: usize = lists.iter().map(|list| list.count.min(most) as usize).sum();
        let matches = stream.alloc::<u64>(MATCH.words() * kept)?;
        let (scratch, spans) = (
            stream.alloc::<[u64; 2]>(pairs)?,
            stream.zeros::<[u32; 2]>(1 + lists.len())?,
        );
        let job = Measuring {
            queries: self.queries.values.at(0),
            rows: block.values.at(0),
            valid: block.valid.at(0),
            candidates,
            p: search.metric.p().unwrap_or(0.0),
            first_row: block.rows.start as u64,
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

        self.collect(lists, &stream.download(&spans)?[1..], &matches)
    }

    /// Sorts each list's matches, which lie at its span, and offers them to its query.
    fn collect(&self, lists: &[List], spans: &[[u32; 2]], matches: &Buffer<u64>) -> Result<()> {
        let answer = |(list, &[start, len]): (&List, &[u32; 2])| {
            (len > 0).then_some((start..start + len, list.query))
        };
        let mut answers: Vec<_> = lists.iter().zip(spans).filter_map(answer).collect();
        answers.sort_unstable_by_key(|(span, _)| span.start);
        let offsets = [0]
            .into_iter()
            .chain(answers.iter().map(|(span, _)| span.end));
        sort_segments(
            self.stream,
            MATCH,
            matches,
            &Segments::new(self.stream, offsets.collect())?,
        )?;

        // One stretch is read on this thread, which need not wait for the threads that are uploading.
        let stretches: Vec<_> = answers
            .chunk_by(|a, b| a.0.start / STRETCH == b.0.start / STRETCH)
            .collect();
        let (main, best) = (self.stream, &self.batch.best);
        stretches.into_par_iter().try_for_each(|stretch| {
            let (first, end) = (stretch[0].0.start, stretch[stretch.len() - 1].0.end);
            let stream = main.job().stream()?;
            stream.wait_for(main)?;
            stream.download_with(matches, 2 * first as usize..2 * end as usize, |words| {
                for (span, query) in stretch {
                    let own = &words.as_chunks().0[(span.start - first) as usize..][..span.len()];
                    best.offer_sorted(*query as usize, own.iter().map(decode));
                }
            })
        })
    }
}

/// Undoes `ordered_key` of `select.cuh`.
fn decode(&[key, row]: &[u64; 2]) -> Match {
    Match {
        distance: f64::from_bits(if key >> 63 == 1 { key ^ 1 << 63 } else { !key }),
        row: row as usize,
    }
}
