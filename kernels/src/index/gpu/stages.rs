//! The launches that answer a chunk of queries: choosing lists, scoring them, and finishing. Nothing here
//! waits for the device but [`Chunk::rank`].

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::{Batch, Centres, Columns, Starts, THREADS, WARP};
use crate::Result;
use crate::device::{Buffer, DevicePtr, Launch};
use crate::neighbors::bound::Bound;
use crate::neighbors::gpu::{CandidatesArgument, scan_program};
use crate::primitives::product::{StripGrid, TILE_COLUMNS, TILE_ROWS};

/// The scores of a tile for one query: 16 bits each, and two floats for each of its four groups.
const TILE_BYTES: usize = 2 * TILE_COLUMNS;
const BESTS_BYTES: usize = 32;
/// Up to this many pairs, bundling them by list costs more than it saves.
const MOST_LONE_PAIRS: usize = 400;
/// The most shared memory for a query's entries. More go in global memory.
const SHARED_BYTES: usize = 42 << 10;
const ENTRY_BYTES: usize = 12;

/// Columns, and the biases that say which of them are eligible.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub columns: &'a Columns,
    biases: &'a Buffer<f32>,
}

/// The lists that each query probes: its nearest, if there are centres, and else the first.
#[derive(Clone, Copy)]
pub(super) struct Probes<'a> {
    lists: &'a Starts,
    centres: Option<&'a Centres>,
    depth: usize,
}

/// A run of a batch's queries, which starts at a multiple of 8.
pub(super) struct Chunk<'a> {
    pub batch: &'a Batch<'a>,
    pub queries: Range<usize>,
}

/// The structs of `lists.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Lists {
    starts: DevicePtr,
    probes: DevicePtr,
    bests: DevicePtr,
    pieces: DevicePtr,
    queries: u32,
    depth: u32,
    tiles: u32,
    unused: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Bundles {
    bundles: DevicePtr,
    pairs: DevicePtr,
    count: DevicePtr,
}

/// The struct of `finish.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Finishing {
    queries: DevicePtr,
    values: DevicePtr,
    rows: DevicePtr,
    biases: DevicePtr,
    norms: DevicePtr,
    thresholds: DevicePtr,
    scratch: DevicePtr,
    answer: [DevicePtr; 3],
    bound: Bound,
    p: f64,
    radius: f64,
    dim: u32,
    k: u32,
    capacity: u32,
    count: u32,
}

impl<'a> Target<'a> {
    pub fn new(columns: &'a Columns, masked: Option<&'a Buffer<f32>>) -> Self {
        Self {
            columns,
            biases: masked.unwrap_or(&columns.operand.biases),
        }
    }
}

impl<'a> Probes<'a> {
    pub fn nearest(lists: &'a Starts, centres: &'a Centres, depth: usize) -> Self {
        assert!(lists.len() == centres.count && (1..=centres.count).contains(&depth));
        Self {
            lists,
            centres: Some(centres),
            depth,
        }
    }

    pub fn first(lists: &'a Starts, depth: usize) -> Self {
        assert!((1..=lists.len()).contains(&depth));
        Self {
            lists,
            centres: None,
            depth,
        }
    }

    /// The scratch that a query needs.
    pub fn query_bytes(&self) -> usize {
        let keys = self
            .centres
            .map_or(0, |centres| centres.operand.biases.bytes());
        keys + self.depth * (16 + self.lists.tiles * (TILE_BYTES + BESTS_BYTES))
    }
}

impl Chunk<'_> {
    /// Writes each query's best matches in its lists to `answer`. Without one, it only raises the thresholds.
    pub fn search_lists(
        &self,
        target: Target<'_>,
        probes: Probes<'_>,
        answer: Option<&Buffer<u32>>,
    ) -> Result<()> {
        let (
            Batch {
                stream,
                kernels,
                searching,
                ..
            },
            count,
        ) = (self.batch, self.queries.len());
        let (pairs, is_scored) = (count * probes.depth, searching.is_scored());
        let tiles = if is_scored {
            pairs * probes.lists.tiles
        } else {
            0
        };
        let listed = probes.centres.map_or(0, |_| pairs);
        let is_bundled = is_scored && listed > MOST_LONE_PAIRS && count > 1;
        let bundled = if is_bundled { pairs } else { 0 };
        let bundles = bundled / TILE_ROWS + bundled.min(probes.lists.len());
        let loads = if is_bundled {
            probes.lists.len() + 1
        } else {
            0
        };
        let keys = probes
            .centres
            .map_or(0, |centres| count * centres.operand.biases.bytes());
        let sizes = [
            4 * loads,
            keys,
            4 * listed,
            4 * bundled,
            16 * bundles,
            4 * TILE_ROWS * bundles,
            tiles * BESTS_BYTES,
            tiles * TILE_BYTES,
        ];
        let (
            scratch,
            [
                loads_at,
                keys,
                chosen,
                tickets,
                bundles_at,
                bundle_pairs,
                bests,
                pieces,
            ],
        ) = self.carve(sizes)?;
        let lists = Lists {
            starts: probes.lists.starts.at(0),
            probes: chosen,
            bests,
            pieces,
            queries: count as u32,
            depth: probes.depth as u32,
            tiles: probes.lists.tiles as u32,
            unused: 0,
        };
        let total = probes.lists.len() as u32;
        let table = Bundles {
            bundles: bundles_at,
            pairs: bundle_pairs,
            count: DevicePtr(loads_at.0 + 4 * u64::from(total)),
        };

        if let Some(centres) = probes.centres {
            let stride = self.score_centres(centres, keys)?;
            if is_bundled {
                stream.zero_first(&scratch, 4 * loads)?;
            }
            let threads = (2 * probes.depth)
                .next_power_of_two()
                .clamp(if count < 256 { 256 } else { 128 }, 512);
            // SAFETY: there is a block for each query, with its keys, and room for its probes and tickets.
            unsafe {
                stream.launch(
                    kernels.select_probes,
                    Launch::new(count, threads),
                    &[
                        &keys,
                        &total,
                        &stride,
                        &lists.depth,
                        &chosen,
                        &loads_at,
                        &tickets,
                    ],
                )
            }?;
        }
        if is_bundled {
            // SAFETY: each list has at most one bundle that is not full, and only if it has a pair.
            unsafe {
                stream.launch(
                    kernels.make_bundles,
                    Launch::new(1, 1024),
                    &[&lists.starts, &total, &loads_at, &table],
                )?;
                stream.launch(
                    kernels.fill_bundles,
                    Launch::covering(pairs, THREADS),
                    &[&chosen, &tickets, &(pairs as u32), &loads_at, &table],
                )?;
            }
        }
        if is_scored {
            let strips = if listed > 0 {
                pairs
            } else {
                probes.depth * count.div_ceil(TILE_ROWS)
            };
            let launch = searching
                .request
                .search
                .product
                .launch(stream.gpu(), strips);
            let (left, right) = (
                self.batch.halves.halves_from(self.queries.start),
                &target.columns.operand.halves,
            );
            let (slices, norms) = (right.slices() as u32, self.batch.norms(self.queries.start));
            // SAFETY: the columns have a tile of padding, and each pair has room for the longest list's scores.
            unsafe {
                stream.launch(
                    kernels.score,
                    launch,
                    &[
                        &left,
                        &right.halves(),
                        &slices,
                        &lists,
                        &table,
                        target.biases,
                        &norms,
                    ],
                )
            }?;
        }
        self.finish(target, lists, CandidatesArgument::zeroed(), answer)
    }

    /// Writes each query's best matches among all the columns to `answer`, unless more than `capacity` pass
    /// its threshold. The chunk is whole tiles of queries, or ends the batch.
    pub fn search_all(
        &self,
        target: Target<'_>,
        capacity: usize,
        answer: &Buffer<u32>,
    ) -> Result<()> {
        let (
            Batch {
                stream, searching, ..
            },
            count,
        ) = (self.batch, self.queries.len());
        let (search, first) = (&searching.request.search, self.queries.start);
        let (entries, counts) = (
            stream.alloc::<u64>(count * capacity)?,
            stream.zeros::<u32>(count.next_multiple_of(TILE_ROWS))?,
        );
        let candidates = CandidatesArgument {
            buffers: [
                entries.at(0),
                counts.at(0),
                self.batch.thresholds(first),
                self.batch.norms(first),
            ],
            capacity: capacity as u32,
            slots: count as u32,
        };
        let grid = StripGrid::new(stream.gpu(), count, 0..target.columns.rows.len());
        let kernel = stream.kernel(&scan_program(search.metric, search.product), "scan")?;
        let (left, right) = (
            self.batch.halves.halves_from(first),
            &target.columns.operand.halves,
        );
        let launch = search.product.launch(stream.gpu(), grid.count());
        // SAFETY: the operands, biases and thresholds are padded to whole tiles, and no padding passes.
        unsafe {
            stream.launch(
                kernel,
                launch,
                &[
                    &left,
                    &right.halves(),
                    &(right.slices() as u32),
                    &grid,
                    target.biases,
                    &candidates,
                ],
            )
        }?;
        self.finish_listed(target, candidates, answer)
    }

    /// Replaces `each` lists for every query by their ranks.
    pub fn rank(&self, centres: &Centres, lists: &mut [u32], each: usize) -> Result<()> {
        let Batch {
            stream, kernels, ..
        } = self.batch;
        assert!(
            lists.len() == self.queries.len() * each
                && lists.iter().all(|&list| (list as usize) < centres.count)
        );
        let keys = stream.alloc::<u32>(self.queries.len() * centres.operand.biases.len())?;
        let (stride, ranks) = (
            self.score_centres(centres, keys.at(0))?,
            stream.upload(lists)?,
        );
        let (count, each, total) = (centres.count as u32, each as u32, lists.len() as u64);
        // SAFETY: there is a warp for each list, which was checked to be a centre's.
        unsafe {
            stream.launch(
                kernels.rank_lists,
                Launch::covering(WARP * lists.len(), THREADS),
                &[&keys, &count, &stride, &each, &total, &ranks],
            )
        }?;
        stream.download_into(&ranks, 0, lists)
    }

    /// Lists each query's `depth` nearest lists, in any order. They last as long as the buffer.
    pub fn nearest_lists(
        &self,
        centres: &Centres,
        depth: usize,
    ) -> Result<(Buffer<u8>, DevicePtr)> {
        let (count, null) = (self.queries.len(), DevicePtr::default());
        let (scratch, [keys, chosen]) =
            self.carve([count * centres.operand.biases.bytes(), 4 * count * depth])?;
        let (stride, total) = (self.score_centres(centres, keys)?, centres.count as u32);
        assert!((1..=centres.count).contains(&depth));
        // SAFETY: there is a block for each query, with its keys, and room for its probes.
        unsafe {
            self.batch.stream.launch(
                self.batch.kernels.select_probes,
                Launch::new(count, 128),
                &[
                    &keys,
                    &total,
                    &stride,
                    &(depth as u32),
                    &chosen,
                    &null,
                    &null,
                ],
            )
        }?;
        Ok((scratch, chosen))
    }

    /// Writes the best of each query's candidates to `answer`.
    pub fn finish_listed(
        &self,
        target: Target<'_>,
        listed: CandidatesArgument,
        answer: &Buffer<u32>,
    ) -> Result<()> {
        self.finish(target, Lists::zeroed(), listed, Some(answer))
    }

    /// Writes a key for each query and padded centre, and returns how many a query has.
    fn score_centres(&self, centres: &Centres, keys: DevicePtr) -> Result<u32> {
        let (
            Batch {
                stream,
                kernels,
                searching,
                ..
            },
            count,
        ) = (self.batch, self.queries.len());
        let (left, right) = (
            self.batch.halves.halves_from(self.queries.start),
            &centres.operand.halves,
        );
        let (grid, stride) = (
            StripGrid::new(stream.gpu(), count, 0..centres.count),
            right.padded_rows() as u32,
        );
        let launch = searching
            .request
            .search
            .product
            .launch(stream.gpu(), grid.count());
        let (slices, norms) = (right.slices() as u32, self.batch.norms(self.queries.start));
        // SAFETY: both operands are padded to whole tiles, and callers give room for the keys.
        unsafe {
            stream.launch(
                kernels.score_centres,
                launch,
                &[
                    &left,
                    &right.halves(),
                    &slices,
                    &grid,
                    &centres.operand.biases,
                    &norms,
                    &keys,
                    &(count as u32),
                    &stride,
                ],
            )
        }?;
        Ok(stride)
    }

    fn finish(
        &self,
        target: Target<'_>,
        lists: Lists,
        listed: CandidatesArgument,
        answer: Option<&Buffer<u32>>,
    ) -> Result<()> {
        let Batch {
            stream,
            kernels,
            searching,
            resident,
            ..
        } = self.batch;
        let (search, count, first) = (
            &searching.request.search,
            self.queries.len(),
            self.queries.start,
        );
        let (k, tiles) = (search.k, (lists.depth * lists.tiles) as usize);
        let multiprocessors = stream.gpu().info().multiprocessors;
        // Small blocks wait least at barriers, and large ones finish a few queries soonest.
        let work = (k / 2).max(tiles / if searching.is_scored() { 16 } else { 1 });
        let threads = match count <= 4 * multiprocessors {
            true => (4 * work).next_power_of_two().clamp(256, 512),
            false => work.next_power_of_two().clamp(32, 256),
        };
        let capacity = (2 * k + k / 2 + 128.max(threads)).next_multiple_of(2);
        let (mut blocks, mut shared, mut scratch) =
            (count, 8 * threads + ENTRY_BYTES * capacity, None);
        if shared > SHARED_BYTES {
            let affordable = stream.available_memory() / 2 / (ENTRY_BYTES * capacity);
            (blocks, shared) = (
                count.min(4 * multiprocessors).min(affordable.max(1)),
                8 * threads,
            );
            scratch = Some(stream.alloc::<u8>(blocks * ENTRY_BYTES * capacity)?);
        }
        let job = Finishing {
            queries: self.batch.values(first),
            values: resident.raw.values().at(0),
            rows: target.columns.rows.at(0),
            biases: target.biases.at(0),
            norms: self.batch.norms(first),
            thresholds: self.batch.thresholds(first),
            scratch: scratch
                .as_ref()
                .map(|scratch| scratch.at(0))
                .unwrap_or_default(),
            answer: answer
                .map(|answer| [0, 2, 3].map(|words| answer.at(words * count * k)))
                .unwrap_or_default(),
            bound: resident.packer.bound,
            p: search.metric.p().unwrap_or(0.0),
            radius: search.radius,
            dim: searching.index.dim as u32,
            k: k as u32,
            capacity: capacity as u32,
            count: count as u32,
        };
        assert!(answer.is_none_or(|answer| answer.len() == count * (3 * k + 1)));
        // SAFETY: each block has room for its entries, and each query for k matches and a count.
        unsafe {
            stream.launch(
                kernels.finish,
                Launch::new(blocks, threads).shared(shared),
                &[&job, &lists, &listed],
            )
        }
    }

    /// One allocation for several tables, as each costs a microsecond or two. An empty table is null.
    fn carve<const N: usize>(&self, sizes: [usize; N]) -> Result<(Buffer<u8>, [DevicePtr; N])> {
        let sizes = sizes.map(|bytes| bytes.next_multiple_of(256));
        let (scratch, mut end) = (self.batch.stream.alloc(sizes.iter().sum())?, 0);
        let places = sizes.map(|bytes| {
            end += bytes;
            if bytes > 0 {
                scratch.at(end - bytes)
            } else {
                DevicePtr::default()
            }
        });
        Ok((scratch, places))
    }
}
