//! The exact search of an index's rows among themselves, which multiplies each pair once and not twice.
//!
//! A scan of its nearest clusters gives each row a *reach* within which its neighbours lie. Rows are put in
//! order of falling reach, and each run of them is scanned against itself and the later rows only. A row that
//! is a later one's neighbour lies within that one's reach, and so within its own. So its scan finds the
//! pair, and *gives* it to the later row's inbox.
//!
//! A run in which a row overflowed has lost pairs. It gives none, and later runs scan its columns too.

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

use super::answers::Answers;
use super::programs::source;
use super::stages::{Chunk, Probes, Target};
use super::{Batch, Columns, Resident, THREADS, WARP};
use crate::Result;
use crate::device::{Buffer, Job, Launch, Program, Source};
use crate::index::layout::{Layout, runs};
use crate::index::plan::Searching;
use crate::index::{Algorithm, Found, Index, Queries, Request};
use crate::neighbors::gpu::{CandidatesArgument, scan_program};
use crate::neighbors::{Rows, Search, pieces};
use crate::primitives::product::{StripGrid, TILE_COLUMNS};

static SOURCE: Source = source("index_mutual", include_str!("mutual.cu"));

/// The queries of a run stay in the cache while the rows stream past.
const RUN_BYTES: usize = 16 << 20;
const MOST_RUN_ROWS: usize = 1 << 14;
/// A run's pairs with itself are multiplied twice.
const LEAST_RUNS: usize = 16;
/// The scan for reaches reads this many rows for each neighbour. Most reaches then hold under 1.5 k rows.
const SEED_ROWS: usize = 250;
/// The search is given up once this share of all the rows has overflowed, as when halves cannot part them.
const MOST_LOST: f64 = 1.0 / 16.0;

pub(super) fn program() -> Program {
    Program::new(&SOURCE)
}

/// Takes an answer, and for each query that it settles, that query and its row.
pub(crate) type Settled<'a> = &'a mut dyn FnMut(&Found, &[(u32, u32)]) -> Result<()>;

impl Index {
    /// Gives `sink` the nearest rows of each row, itself included, and returns the rows that are left
    /// without: all of them unless the index is on the GPU. Every row is valid, and the metric has an embedding.
    pub(crate) fn search_mutually(
        &self,
        job: &Job,
        rows: &Rows<'_>,
        search: Search,
        sink: Settled<'_>,
    ) -> Result<Vec<u32>> {
        let request = Request {
            search: Search {
                k: search.k.min(rows.len()),
                ..search
            },
            recall: 1.0,
            algorithm: Algorithm::Exact,
        };
        let progress = RefCell::new((vec![false; rows.len()], sink));
        self.on_a_device(job, rows, &request, None, rows.len(), |searching| {
            let (is_settled, sink) = &mut *progress.borrow_mut();
            let Some(resident) = searching
                .resident
                .as_deref()
                .filter(|_| searching.is_scored())
            else {
                return Ok(());
            };
            Mutual {
                searching,
                resident,
            }
            .search(&mut |found, settled| {
                (settled.iter()).for_each(|&(_, row)| is_settled[row as usize] = true);
                sink(found, settled)
            })
        })?;
        let is_settled = progress.into_inner().0;
        Ok((0..rows.len() as u32)
            .filter(|&row| !is_settled[row as usize])
            .collect())
    }
}

struct Mutual<'a> {
    searching: &'a Searching<'a>,
    resident: &'a Resident,
}

/// What all runs share. It belongs to the resident stream, which a batch orders itself with when it is dropped.
struct Table {
    columns: Columns,
    inboxes: Lists,
    thresholds: Buffer<f32>,
}

/// Candidates, without their thresholds.
struct Lists {
    entries: Buffer<u64>,
    counts: Buffer<u32>,
    capacity: usize,
}

impl Mutual<'_> {
    fn search(&self, sink: Settled<'_>) -> Result<()> {
        let Searching {
            index,
            rows,
            request,
            ..
        } = self.searching;
        let (stream, k) = (self.resident.raw.values().stream(), request.search.k);
        let inbox = 4 * k + 32;
        if 2 * rows.len() * (8 * inbox + 2 * index.dim + 144) > stream.available_memory() {
            return Ok(());
        }
        let (order, mut thresholds) = self.order()?;
        thresholds.resize(rows.len().next_multiple_of(TILE_COLUMNS), f32::NAN);
        let layout = Layout {
            starts: runs(order.len()),
            rows: order,
        };
        let table = Table {
            columns: Columns::new(stream, &self.resident.packer, &self.resident.raw, &layout)?,
            inboxes: Lists {
                entries: stream.alloc(rows.len() * inbox)?,
                counts: stream.zeros(rows.len())?,
                capacity: inbox,
            },
            thresholds: stream.upload(&thresholds)?,
        };
        stream.synchronize()?;

        let len = (RUN_BYTES / (2 * index.dim))
            .min(MOST_RUN_ROWS)
            .min(rows.len() / LEAST_RUNS);
        let runs = pieces(0..rows.len(), (len / TILE_COLUMNS).max(1) * TILE_COLUMNS);
        let origins = rows.origins(layout.rows.iter().map(|&row| row as usize));
        let queries = Vec::from_iter(runs.clone().map(|run| Queries {
            rows: (*rows).clone().ordered(&origins[run.clone()]),
            selves: Some(&layout.rows[run]),
        }));
        let mut lost = 0;
        let mut settle = |(_batch, run, answer): (Batch<'_>, Range<usize>, Buffer<u32>)| {
            let mut answers = Answers::new(run.len(), k);
            answers.fetch(0..run.len(), &answer)?;
            let overflowed = answers.overflowed();
            let settled = (0..).zip(layout.rows[run].iter().copied());
            let settled =
                settled.filter(|(query, _)| overflowed.binary_search(&(*query as usize)).is_err());
            lost += overflowed.len();
            sink(&answers.into_found(), &Vec::from_iter(settled))?;
            Result::<_>::Ok(lost as f64 <= MOST_LOST * rows.len() as f64)
        };
        let (mut ungiven, mut waiting) = (Vec::<Range<usize>>::new(), None);
        for (run, queries) in runs.zip(&queries) {
            let batch = Batch::load(self.searching, self.resident, queries)?;
            let onwards = run.start..rows.len();
            let lists = table.scan(&batch, &run, ungiven.iter().cloned().chain([onwards]))?;
            // The last run comes back during this one's scan, and has then given all that it will.
            if !waiting.take().map_or(Ok(true), &mut settle)? {
                return Ok(());
            }
            let counts = batch.stream.download(&lists.counts)?;
            let is_whole = |(&count, threshold): (&u32, &f32)| {
                count as usize <= lists.capacity && !threshold.is_nan()
            };
            let gives = counts.iter().zip(&thresholds[run.clone()]).all(is_whole);
            match ungiven.last_mut() {
                _ if gives => {}
                Some(last) if last.end == run.start => last.end = run.end,
                _ => ungiven.push(run.clone()),
            }
            let answer = table.finish(&batch, &run, &lists, gives)?;
            waiting = Some((batch, run, answer));
        }
        waiting.map(settle).transpose().map(drop)
    }

    /// The rows in order of falling reach, and for each the least score of a row within it.
    fn order(&self) -> Result<(Vec<u32>, Vec<f32>)> {
        let (
            Searching {
                index,
                rows,
                request,
                ..
            },
            columns,
        ) = (self.searching, &self.resident.columns);
        let share = (SEED_ROWS * request.search.k) as f64 / rows.len() as f64;
        let depth = |lists: usize| {
            ((share.min(0.125) * lists as f64) as usize)
                .max(4)
                .min(lists)
        };
        let probes = match &self.resident.centres {
            Some(centres) => Probes::nearest(&columns.lists, centres, depth(centres.count)),
            None => Probes::first(&columns.runs, depth(columns.runs.len())),
        };
        let (selves, bound) = (Vec::from_iter(0..rows.len() as u32), index.bound());
        let mut reaches = Vec::with_capacity(rows.len());
        for run in pieces(0..rows.len(), 4 * MOST_RUN_ROWS) {
            let queries = Queries {
                rows: rows.slice(run.clone()),
                selves: Some(&selves[run.clone()]),
            };
            let batch = Batch::load(self.searching, self.resident, &queries)?;
            for queries in pieces(
                0..run.len(),
                batch.chunk_len(probes.query_bytes(), MOST_RUN_ROWS),
            ) {
                Chunk {
                    batch: &batch,
                    queries,
                }
                .search_lists(Target::new(columns, None), probes, None)?;
            }
            let limits = batch.stream.download(&batch.limits)?;
            let (norms, thresholds) = limits.split_at(limits.len() / 2);
            reaches.extend(selves[run].iter().zip(norms).zip(thresholds).map(
                |((&row, &norm), &threshold)| {
                    // An outlier has no threshold.
                    let reach = bound.reach(norm.into(), threshold.into());
                    (
                        if threshold.is_nan() {
                            f64::INFINITY
                        } else {
                            reach
                        },
                        row,
                        norm,
                    )
                },
            ));
        }
        reaches.par_sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        let threshold = |reach: f64, norm: f32| match norm.is_finite() {
            true => (bound.floor(norm.into(), reach) as f32).next_down(),
            false => f32::NAN,
        };
        Ok(reaches
            .into_par_iter()
            .map(|(reach, row, norm)| (row, threshold(reach, norm)))
            .unzip())
    }
}

impl Table {
    /// The lists as the candidates of `slots`.
    fn candidates(
        &self,
        batch: &Batch<'_>,
        lists: &Lists,
        slots: &Range<usize>,
    ) -> CandidatesArgument {
        CandidatesArgument {
            buffers: [
                lists.entries.at(0),
                lists.counts.at(0),
                self.thresholds.at(slots.start),
                batch.norms(0),
            ],
            capacity: lists.capacity as u32,
            slots: slots.len() as u32,
        }
    }

    /// Queues the scan of a run against these columns.
    fn scan(
        &self,
        batch: &Batch<'_>,
        run: &Range<usize>,
        columns: impl Iterator<Item = Range<usize>>,
    ) -> Result<Lists> {
        let (stream, search, operand) = (
            &batch.stream,
            &batch.searching.request.search,
            &self.columns.operand,
        );
        let capacity = 16 * search.k + 2048;
        let lists = Lists {
            entries: stream.alloc(run.len() * capacity)?,
            counts: stream.zeros(run.len().next_multiple_of(TILE_COLUMNS))?,
            capacity,
        };
        let kernel = stream.kernel(&scan_program(search.metric, search.product), "scan")?;
        let (left, right, slices) = (
            batch.halves.halves(),
            operand.halves.halves(),
            operand.halves.slices() as u32,
        );
        for columns in columns {
            let grid = StripGrid::new(stream.gpu(), run.len(), columns);
            let (launch, candidates) = (
                search.product.launch(stream.gpu(), grid.count()),
                self.candidates(batch, &lists, run),
            );
            // SAFETY: the operands, biases and thresholds are padded to whole tiles, and no padding passes.
            unsafe {
                stream.launch(
                    kernel,
                    launch,
                    &[&left, &right, &slices, &grid, &operand.biases, &candidates],
                )
            }?;
        }
        Ok(lists)
    }

    /// Queues the exchange of a run's candidates, and its answer. It may give only if none overflowed.
    fn finish(
        &self,
        batch: &Batch<'_>,
        run: &Range<usize>,
        lists: &Lists,
        gives: bool,
    ) -> Result<Buffer<u32>> {
        let (stream, biases) = (&batch.stream, &self.columns.operand.biases);
        let candidates = self.candidates(batch, lists, run);
        let inboxes = self.candidates(batch, &self.inboxes, &(0..self.inboxes.counts.len()));
        // SAFETY: there is a warp for each slot, and an inbox for every column that can be a candidate.
        unsafe {
            stream.launch(
                stream.kernel(&program(), "exchange")?,
                Launch::covering(WARP * run.len(), THREADS),
                &[
                    &candidates,
                    &inboxes,
                    biases,
                    &(run.start as u32),
                    &u32::from(gives),
                ],
            )
        }?;
        let answer =
            stream.zeros(Answers::new(0, batch.searching.request.search.k).words(run.len()))?;
        let chunk = Chunk {
            batch,
            queries: 0..run.len(),
        };
        chunk.finish_listed(Target::new(&self.columns, None), candidates, &answer)?;
        Ok(answer)
    }
}
