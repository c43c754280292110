//! The scan of one group: rounds over ever more columns, with thresholds tightened between them.
//!
//! After n columns a query's threshold lets in about k of every n. So a round that multiplies the
//! columns seen by g finds k(g − 1) candidates, and the whole scan O(k log n), without a sorted list
//! anywhere. The host queues all the rounds and waits once.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::measure::List;
use super::operand::{Form, Method, Operand, TILE_MARGIN};
use super::{Block, Gpu, QUERY_THREADS, source};
use crate::Result;
use crate::device::{Buffer, DevicePtr, Launch, Program, Source, Stream};
use crate::distance::Metric;
use crate::neighbors::bound::{Bound, MOST_DIM};
use crate::neighbors::{Group, Match, Precision};
use crate::primitives::product::TILE_COLUMNS;

static TIGHTEN: Source = source("neighbors_tighten", include_str!("tighten.cu"));

/// The g of the rounds, at most.
const GROWTH: f64 = 4.0;
/// A query has room for twice the candidates that a round should leave it, and at least this many.
const LEAST_CAPACITY: usize = 1024;
/// A query that overflowed is searched again with this many times the room.
const RETRY_GROWTH: usize = 8;
/// The queries of one scan stay in the cache while the base streams past.
const QUERY_CACHE_BYTES: usize = 16 << 20;
/// A scan's launches take as long as measuring this many bytes of pairs.
const LEAST_SCAN_BYTES: usize = 1 << 30;
/// With fewer queries, preparing the operand costs more than measuring every pair.
const LEAST_SCAN_QUERIES: usize = 4;

/// For scores from tensor cores under `metric`, or else from tiles.
pub(super) fn tighten_program(metric: Option<Metric>) -> Program {
    match metric {
        Some(metric) => Program::new(&TIGHTEN).define("DOT", u8::from(metric == Metric::Dot)),
        None => Program::new(&TIGHTEN).define("TILE_MARGIN", TILE_MARGIN),
    }
}

/// See `candidates.cuh`.
pub(super) struct Candidates {
    entries: Buffer<u64>,
    counts: Buffer<u32>,
    pub thresholds: Buffer<f32>,
    norms: Buffer<f32>,
    capacity: usize,
    slots: usize,
}

/// [`Candidates`] as a kernel's argument.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct CandidatesArgument {
    pub buffers: [DevicePtr; 4],
    pub capacity: u32,
    pub slots: u32,
}

impl Candidates {
    fn new(stream: &Stream, slots: usize, capacity: usize) -> Result<Self> {
        let padded = slots.next_multiple_of(TILE_COLUMNS);
        Ok(Self {
            entries: stream.alloc(slots * capacity)?,
            counts: stream.zeros(padded)?,
            thresholds: stream.alloc(padded)?,
            norms: stream.zeros(padded)?,
            capacity,
            slots,
        })
    }

    pub fn argument(&self) -> CandidatesArgument {
        CandidatesArgument {
            buffers: [
                self.entries.at(0),
                self.counts.at(0),
                self.thresholds.at(0),
                self.norms.at(0),
            ],
            capacity: self.capacity as u32,
            slots: self.slots as u32,
        }
    }
}

impl Gpu<'_> {
    /// Searches the group's rows for `queries`, and returns those that must be measured against every
    /// row: all if a scan would not pay, and else those that overflowed however they were scanned.
    pub(super) fn scan(
        &self,
        block: &Block,
        group: &Group,
        mut queries: Vec<u32>,
        kept: &mut Option<Operand>,
    ) -> Result<Vec<u32>> {
        let (search, rows) = (self.batch.search, group.rows.len());
        let Some(mut method) = self.method(group) else {
            return Ok(queries);
        };
        let selective = search.k < rows / 4;
        let mut capacity = LEAST_CAPACITY
            .max(if selective {
                2 * GROWTH as usize * search.k
            } else {
                0
            })
            .min(rows);
        for attempt in 0.. {
            if queries.is_empty() || self.batch.best.is_crowded() {
                break;
            }
            // Half precision cannot part these neighbours, unless it is the radius that lets so many in.
            if attempt == 2 && selective && search.metric != Metric::Dot {
                method = Method::Tiles;
            }
            let operand = self.operand(block, &group.rows, method, kept)?;
            let query_bytes = method.row_bytes(self.batch);
            let scratch = self.scratch_bytes();
            if 3 * capacity * size_of::<Match>() > scratch / 2 {
                break;
            }
            let most = (scratch / (8 * capacity + query_bytes))
                .min((QUERY_CACHE_BYTES / query_bytes).max(1024));
            let share = queries.len().div_ceil(queries.len().div_ceil(most.max(1)));
            let mut overflowed = Vec::new();
            for queries in queries
                .chunks(share)
                .take_while(|_| !self.batch.best.is_crowded())
            {
                overflowed.extend(self.scan_once(block, operand, queries, capacity)?);
            }
            (queries, capacity) = (overflowed, capacity * RETRY_GROWTH);
            if capacity > rows / 2 {
                break;
            }
        }
        Ok(queries)
    }

    fn method(&self, group: &Group) -> Option<Method> {
        let (search, dim) = (self.batch.search, self.batch.dim);
        let pair_bytes = (dim * self.batch.base.element().size()).max(128);
        let pays = group.queries.len() >= LEAST_SCAN_QUERIES
            && group.pairs().saturating_mul(pair_bytes) >= LEAST_SCAN_BYTES
            && (search.k < group.rows.len() / 4 || search.radius.is_finite());
        match search.precision {
            Precision::Auto if !pays => None,
            Precision::Auto | Precision::Half if search.is_product() && dim <= MOST_DIM => {
                Some(Method::TensorCores)
            }
            // A tile's error under `dot` is not relative to its distance.
            _ if search.metric == Metric::Dot => None,
            _ => Some(Method::Tiles),
        }
    }

    /// Returns the queries that overflowed; the others' matches go to their lists.
    fn scan_once(
        &self,
        block: &Block,
        operand: &Operand,
        queries: &[u32],
        capacity: usize,
    ) -> Result<Vec<u32>> {
        let (stream, search) = (self.stream, self.batch.search);
        let mut candidates = Candidates::new(stream, queries.len(), capacity)?;
        let scan = self.start_scan(block, operand, queries, &mut candidates)?;
        let (metric, bound, biases) = match &operand.form {
            Form::Halves(packed) => (Some(search.metric), packed.bound, packed.biases.at(0)),
            Form::Tiles(_) => (None, Bound::zeroed(), DevicePtr::default()),
        };
        let tighten = stream.kernel(&tighten_program(metric), "tighten")?;
        let (launch, k) = (Launch::new(queries.len(), QUERY_THREADS), search.k as u32);
        for (index, part) in operand.parts.iter().enumerate() {
            self.fill(block, operand, index)?;
            for columns in rounds(part.len(), search.k) {
                // A later part adds few candidates, unless the base is sorted and its rows are nearer.
                let is_needed = index == 0 || part.start + columns.end == operand.rows.len();
                let fewest = if is_needed { k } else { k.saturating_mul(2) };
                scan(part.start + columns.start..part.start + columns.end)?;
                // SAFETY: there is one block for each slot, and the biases are read only if they exist.
                unsafe {
                    stream.launch(
                        tighten,
                        launch,
                        &[&candidates.argument(), &k, &fewest, &bound, &biases],
                    )
                }?;
            }
        }

        let counts = stream.download(&candidates.counts)?;
        let (mut lists, mut overflowed) = (Vec::with_capacity(queries.len()), Vec::new());
        for (slot, (&query, count)) in queries.iter().zip(counts).enumerate() {
            match count as usize {
                0 => {}
                count if count > capacity => overflowed.push(query),
                count => lists.push(List::new(query, slot * capacity..slot * capacity + count)),
            }
        }
        self.measure(
            block,
            lists.into_iter(),
            [candidates.entries.at(0), operand.picks.at(0)],
        )?;
        Ok(overflowed)
    }
}

/// The columns of each round. The first has no threshold, so it is just long enough to set one.
fn rounds(columns: usize, k: usize) -> impl Iterator<Item = Range<usize>> {
    let first = (2 * k).max(TILE_COLUMNS) as f64;
    let ratio = (columns as f64 / first).max(1.0);
    let later = ratio.log(GROWTH).ceil() as i32;
    let end = move |round: i32| match round {
        -1 => 0,
        _ if round == later => columns,
        _ => ((first * ratio.powf(f64::from(round) / f64::from(later))) as usize)
            .next_multiple_of(TILE_COLUMNS)
            .min(columns),
    };
    (0..=later)
        .map(move |round| end(round - 1)..end(round))
        .filter(|columns| !columns.is_empty())
}
