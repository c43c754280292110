//! A batch of queries on the GPU: which stages it goes through, in how many chunks, and its way back.

use super::answers::Answers;
use super::programs::{Kernels, Variant};
use super::stages::{Chunk, Probes, Target};
use super::walk::Operands;
use super::{Columns, Resident, THREADS, WARP};
use crate::Result;
use crate::device::{Buffer, DevicePtr, Launch, Stream};
use crate::index::Found;
use crate::index::filter::RowSet;
use crate::index::layout::Layout;
use crate::index::plan::{Loaded, Queries, Searching};
use crate::index::walk::Walk;
use crate::neighbors::pieces;
use crate::primitives::product::{HalfMatrix, TILE_ROWS};
use crate::vectors::Element;

/// The most that a chunk's scores and tables may take. Each chunk reads the lists again.
const SCRATCH_BYTES: usize = 5 << 29;
/// Larger answers come back in chunks, while the next is searched.
const ANSWER_BYTES: usize = 32 << 20;
const CHUNK_QUERIES: usize = 1 << 14;
/// An exact search of up to this many pairs writes every score. A larger one first finds thresholds.
const MOST_SCORED_PAIRS: usize = 400_000_000;
/// The queries of an exact search stay in the cache while the rows stream past.
const QUERY_CACHE_BYTES: usize = 16 << 20;
/// The recall of the scan that finds those thresholds, and the share of unclustered rows that it reads.
const SEED_RECALL: f64 = 0.7;
const SEED_SHARE: usize = 16;

pub(crate) struct Batch<'a> {
    pub(super) searching: &'a Searching<'a>,
    pub(super) resident: &'a Resident,
    pub(super) stream: Stream,
    pub(super) kernels: Kernels,
    queries: &'a Queries<'a>,
    /// The queries as they were given. They are uploaded unless they are a run of the index's own rows.
    values: DevicePtr,
    _uploaded: Option<Buffer<u8>>,
    pub(super) halves: HalfMatrix,
    /// The norm of each padded query, and then the threshold of each.
    pub(super) limits: Buffer<f32>,
    /// Whether kernels may still be reading the resident index.
    is_busy: bool,
}

impl<'a> Batch<'a> {
    pub fn load(
        searching: &'a Searching<'a>,
        resident: &'a Resident,
        queries: &'a Queries<'a>,
    ) -> Result<Self> {
        let (index, search, rows) = (searching.index, &searching.request.search, &queries.rows);
        let (stream, dim) = (searching.job.stream()?, index.dim);
        let elements = [rows.element(), resident.packer.element];
        let kernels = resident.kernels(
            &stream,
            Variant {
                metric: index.metric,
                elements,
                dim,
                product: search.product,
            },
        )?;
        let fits = rows.fit(index.metric, dim)?;
        let fits = fits
            .map(|fits| stream.upload::<u8>(bytemuck::cast_slice(&fits)))
            .transpose()?;
        let row_bytes = dim * rows.element().size();
        let is_run = |selves: &&[u32]| selves.is_sorted_by(|a, b| a + 1 == *b);
        let (values, uploaded) = match queries.selves.filter(is_run) {
            Some(&[first, ..]) => (resident.raw.values().at(first as usize * row_bytes), None),
            _ => {
                let values = match queries.selves {
                    Some(selves) => resident.raw.pick(&stream, selves, row_bytes)?,
                    None => rows.to_device(&stream, dim)?,
                };
                (values.at(0), Some(values))
            }
        };
        // A chunk's last tile may start at any multiple of 8.
        let halves = HalfMatrix::alloc(&stream, rows.len() + TILE_ROWS, dim)?;
        let limits = stream.zeros(2 * halves.padded_rows())?;
        let batch = Self {
            searching,
            resident,
            stream,
            kernels,
            queries,
            values,
            _uploaded: uploaded,
            halves,
            limits,
            is_busy: true,
        };

        let packing = resident
            .packer
            .packing(values, DevicePtr::default(), &batch.halves);
        let (count, padded) = (rows.len() as u32, rows.len().next_multiple_of(TILE_ROWS));
        let (fits_at, reach) = (
            fits.as_ref().map(|fits| fits.at(0)).unwrap_or_default(),
            index.frame.reach(search.radius),
        );
        let launch = Launch::covering(WARP * padded, THREADS);
        // SAFETY: there is a warp for each padded query, and the halves, norms and thresholds have room for it.
        unsafe {
            batch.stream.launch(
                kernels.pack_queries,
                launch,
                &[
                    &packing,
                    &count,
                    &(padded as u32),
                    &fits_at,
                    &reach,
                    &batch.norms(0),
                    &batch.thresholds(0),
                ],
            )
        }?;
        Ok(batch)
    }

    pub(super) fn values(&self, query: usize) -> DevicePtr {
        DevicePtr(
            self.values.0
                + (query * self.searching.index.dim * self.queries.rows.element().size()) as u64,
        )
    }

    pub(super) fn norms(&self, query: usize) -> DevicePtr {
        self.limits.at(query)
    }

    pub(super) fn thresholds(&self, query: usize) -> DevicePtr {
        self.limits.at(self.halves.padded_rows() + query)
    }

    /// The types of the queries and of the rows.
    pub(super) fn elements(&self) -> [Element; 2] {
        [self.queries.rows.element(), self.resident.packer.element]
    }

    fn len(&self) -> usize {
        self.queries.rows.len()
    }

    /// The resident columns' biases with the rows that are not eligible hidden, if there are any.
    fn masked_biases(&self) -> Result<Option<Buffer<f32>>> {
        let Some(filter) = self.searching.filter else {
            return Ok(None);
        };
        let Columns { operand, rows, .. } = &self.resident.columns;
        let (eligible, masked) = (
            self.stream.upload(&filter.words)?,
            self.stream.alloc(operand.biases.len())?,
        );
        let (count, padded) = (rows.len() as u32, masked.len() as u32);
        // SAFETY: there is a thread for each padded column, and the filter has a bit for each row.
        unsafe {
            self.stream.launch(
                self.kernels.mask,
                Launch::covering(masked.len(), THREADS),
                &[rows, &operand.biases, &eligible, &count, &padded, &masked],
            )
        }?;
        Ok(Some(masked))
    }

    /// How many queries to take at a time, if each needs this much scratch. It is a multiple of 8, and of
    /// a tile's rows unless it is smaller.
    pub(super) fn chunk_len(&self, query_bytes: usize, most: usize) -> usize {
        let answer_bytes = 12 * self.searching.request.search.k;
        let bytes = query_bytes + answer_bytes;
        let mut len = most.min(ANSWER_BYTES / answer_bytes).max(TILE_ROWS);
        let mut affordable = SCRATCH_BYTES.min(self.stream.free_memory() / 3 * 2) / bytes;
        // Other indexes are evicted only for a tile of queries.
        if affordable < TILE_ROWS.min(self.len()) {
            affordable =
                (SCRATCH_BYTES.min(self.stream.available_memory() / 2) / bytes).min(TILE_ROWS);
        }
        if affordable < len.min(self.len()) {
            len = if affordable < TILE_ROWS {
                affordable
            } else {
                affordable / TILE_ROWS * TILE_ROWS
            };
        }
        let even = self.len().div_ceil(self.len().div_ceil(len.max(1)));
        match len < TILE_ROWS {
            true => (len / 8 * 8).max(8),
            false => even.next_multiple_of(TILE_ROWS),
        }
    }

    /// Answers the queries `len` at a time. Each chunk comes back while the next is searched.
    fn in_chunks(
        &self,
        len: usize,
        search: impl Fn(&Chunk<'_>, &Buffer<u32>) -> Result<()>,
    ) -> Result<Answers> {
        let mut answers = Answers::new(self.len(), self.searching.request.search.k);
        let mut waiting = None;
        for queries in pieces(0..self.len(), len) {
            let mut answer = self.stream.zeros(answers.words(queries.len()))?;
            search(
                &Chunk {
                    batch: self,
                    queries: queries.clone(),
                },
                &answer,
            )?;
            if queries.end < self.len() {
                answer.move_to(&self.searching.job.stream()?)?;
            }
            if let Some((queries, answer)) = waiting.replace((queries, answer)) {
                answers.fetch(queries, &answer)?;
            }
        }
        waiting.map_or(Ok(()), |(queries, answer)| answers.fetch(queries, &answer))?;
        Ok(answers)
    }

    /// Searches the lists that each query probes.
    fn search_lists(&self, target: Target<'_>, probes: Probes<'_>) -> Result<Answers> {
        let len = self.chunk_len(probes.query_bytes(), CHUNK_QUERIES);
        self.in_chunks(len, |chunk, answer| {
            chunk.search_lists(target, probes, Some(answer))
        })
    }

    /// A shallow scan gives each query a threshold, and one product with all the columns then keeps only
    /// the scores that pass it.
    fn search_all(&self, target: Target<'_>, is_clustered: bool) -> Result<Answers> {
        let Searching { index, request, .. } = self.searching;
        let (k, columns) = (request.search.k, target.columns);
        let every_run = Probes::first(&columns.runs, columns.runs.len());
        if self.len() <= 2 * TILE_ROWS
            || self.len() * columns.rows.len() <= MOST_SCORED_PAIRS
            || k > columns.rows.len() / 256
        {
            return self.search_lists(target, every_run);
        }
        let (seeds, capacity) = match self.resident.centres.as_ref().filter(|_| is_clustered) {
            Some(centres) => {
                let rank = (k as f64 / self.searching.share()) as usize;
                let depth = match &index.calibration {
                    Some(calibration) => calibration.depth(rank, SEED_RECALL).lists,
                    None => 4 + 32 * rank * centres.count / columns.rows.len(),
                };
                (
                    Probes::nearest(
                        &columns.lists,
                        centres,
                        depth
                            .clamp(4, centres.count.div_ceil(SEED_SHARE).max(4))
                            .min(centres.count),
                    ),
                    8 * k + 1024,
                )
            }
            None => (
                Probes::first(&columns.runs, columns.runs.len().div_ceil(SEED_SHARE)),
                3 * SEED_SHARE * k + 1024,
            ),
        };
        let len = self.chunk_len(
            seeds.query_bytes() + 8 * capacity,
            QUERY_CACHE_BYTES / (2 * index.dim),
        );
        if len < TILE_ROWS {
            return self.search_lists(target, every_run);
        }
        let mut answers = self.in_chunks(len, |chunk, answer| {
            chunk.search_lists(target, seeds, None)?;
            chunk.search_all(target, capacity, answer)
        })?;
        let overflowed = answers.overflowed();
        if !overflowed.is_empty() {
            let again = self.queries.with_subset(&overflowed, |queries| {
                Batch::load(self.searching, self.resident, queries)?.search_lists(target, every_run)
            })?;
            answers.replace(&overflowed, &again);
        }
        Ok(answers)
    }

    /// Runs work that ends by waiting for the device.
    fn finish<T>(&mut self, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.is_busy = true;
        let done = work(self)?;
        self.is_busy = false;
        Ok(done)
    }
}

impl Loaded for Batch<'_> {
    fn scan(&mut self, depth: usize) -> Result<Found> {
        let Resident {
            columns,
            centres: Some(centres),
            ..
        } = self.resident
        else {
            return self.exact();
        };
        self.finish(|batch| {
            let masked = batch.masked_biases()?;
            batch.search_lists(
                Target::new(columns, masked.as_ref()),
                Probes::nearest(&columns.lists, centres, depth),
            )
        })
        .map(Answers::into_found)
    }

    fn exact(&mut self) -> Result<Found> {
        if let Some(found) = self.searching.unprepared_exact(self.queries) {
            return found;
        }
        self.finish(|batch| {
            let (
                searching,
                Resident {
                    raw,
                    packer,
                    columns,
                    ..
                },
            ) = (batch.searching, batch.resident);
            let compacts = |filter: &&RowSet| {
                searching.work(batch.len()).compacts(&searching.rates())
                    && filter.len() * (2 * packer.dim() + 136) < batch.stream.available_memory() / 2
            };
            match searching.filter.filter(compacts) {
                Some(filter) => {
                    let columns = Columns::new(
                        &batch.stream,
                        packer,
                        raw,
                        &Layout::shuffled(&filter.to_vec()),
                    )?;
                    batch.search_all(Target::new(&columns, None), false)
                }
                None => {
                    batch.search_all(Target::new(columns, batch.masked_biases()?.as_ref()), true)
                }
            }
        })
        .map(Answers::into_found)
    }

    fn walk(&mut self, walk: &Walk<'_>) -> Result<(Found, Vec<usize>)> {
        let Some(centres) = &self.resident.centres else {
            return Ok((self.exact()?, Vec::new()));
        };
        let links = walk.links.on_device(&self.stream)?;
        let found = self.finish(|batch| {
            let hidden = walk.hidden.map(|hidden| batch.stream.upload(hidden));
            let (masked, hidden) = (batch.masked_biases()?, hidden.transpose()?);
            let operands = Operands {
                centres,
                links: &links,
                masked: masked.as_ref(),
                hidden: hidden.as_ref(),
            };
            let len = batch.chunk_len(
                centres.operand.biases.bytes() + 8 * walk.window + 256,
                usize::MAX,
            );
            batch.in_chunks(len, |chunk, answer| chunk.walk(walk, &operands, answer))
        });
        if self.is_busy {
            // The links may now be evicted, and are freed in the order of their own stream.
            links.stream().wait_for(&self.stream)?;
        }
        let answers = found?;
        let overflowed = answers.overflowed();
        Ok((answers.into_found(), overflowed))
    }

    fn rank(&mut self, lists: &mut [u32], each: usize) -> Result<()> {
        let Some(centres) = &self.resident.centres else {
            return Ok(());
        };
        self.finish(|batch| {
            let len = batch.chunk_len(4 * (centres.operand.biases.len() + each), usize::MAX);
            let mut chunks = pieces(0..batch.len(), len).zip(lists.chunks_mut(len * each));
            chunks.try_for_each(|(queries, lists)| {
                Chunk { batch, queries }.rank(centres, lists, each)
            })
        })
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        if self.is_busy {
            // The index may be evicted at any time, and is freed in the order of its own stream.
            self.resident
                .raw
                .values()
                .stream()
                .wait_for(&self.stream)
                .ok();
        }
    }
}
