//! The launches of a graph walk: with one block for each query, or with a crew of several.

use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};

use super::programs::source;
use super::stages::{Chunk, Target};
use super::{Batch, Centres};
use crate::Result;
use crate::device::{Buffer, DevicePtr, Launch, Program, Source};
use crate::distance::Metric;
use crate::index::walk::{DEGREE, Walk};
use crate::neighbors::Precision;
use crate::neighbors::gpu::CandidatesArgument;
use crate::primitives::product::{Halves, Product, SLICE};
use crate::vectors::Element;

static SOURCE: Source = source("index_walk", include_str!("walk.cu"));

/// A longer query would not leave room in shared memory on every card.
const MOST_HALF_DIM: usize = 8192;
const MOST_THREADS: usize = 512;
/// What the kernel declares, rounded up.
const STATIC_SHARED_BYTES: usize = 1024;
/// Posting a step's columns takes as long as one block takes to score this many bytes.
const LEAST_CREW_BYTES: usize = 200 << 10;

pub(super) fn program(
    metric: Metric,
    [left, right]: [Element; 2],
    is_half: bool,
    is_spilled: bool,
) -> Program {
    (Product::Portable.specialise(Program::new(&SOURCE)))
        .define("METRIC", metric.cuda_type())
        .define("LEFT", left.cuda_type())
        .define("RIGHT", right.cuda_type())
        .define("DOT", u8::from(metric == Metric::Dot))
        .define("DEGREE", DEGREE)
        .define("HALF", u8::from(is_half))
        .define("SPILLED", u8::from(is_spilled))
}

/// The struct of `walk.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Walking {
    halves: Halves,
    query_halves: Halves,
    values: DevicePtr,
    queries: DevicePtr,
    rows: DevicePtr,
    links: DevicePtr,
    biases: DevicePtr,
    masked: DevicePtr,
    starts: DevicePtr,
    probes: DevicePtr,
    hidden: DevicePtr,
    scratch: DevicePtr,
    boards: DevicePtr,
    p: f64,
    dim: u32,
    slices: u32,
    depth: u32,
    size: u32,
    parents: u32,
    slots: u32,
    k: u32,
    crew: u32,
    scratch_words: u32,
    board_words: u32,
}

/// What every chunk of a walk reads.
pub(super) struct Operands<'a> {
    pub centres: &'a Centres,
    pub links: &'a Buffer<u32>,
    pub masked: Option<&'a Buffer<f32>>,
    pub hidden: Option<&'a Buffer<u32>>,
}

impl Batch<'_> {
    fn scores_halves(&self, walk: &Walk<'_>) -> bool {
        let is_named = self.searching.request.search.precision == Precision::Half;
        self.searching.is_scored()
            && self.searching.index.dim <= MOST_HALF_DIM
            && (is_named || !walk.links.is_blurred)
    }

    /// The blocks of each of `count` queries: several if they are few and their steps are long.
    fn crew(&self, walk: &Walk<'_>, count: usize) -> usize {
        let index = self.searching.index;
        let value_bytes = if self.scores_halves(walk) {
            2
        } else {
            self.resident.packer.element.size()
        };
        // About a third of a step's links are new.
        let step_bytes = walk.parents() * DEGREE / 3 * index.dim * value_bytes;
        let most = self.stream.gpu().info().multiprocessors / count;
        match index.walk_blocks.load(Relaxed) {
            0 if step_bytes < LEAST_CREW_BYTES => 1,
            0 => (walk.parents() / 4).min(most).max(1),
            blocks => blocks,
        }
    }
}

impl Chunk<'_> {
    /// Walks for each query, and writes its best matches to `answer`.
    pub fn walk(
        &self,
        walk: &Walk<'_>,
        operands: &Operands<'_>,
        answer: &Buffer<u32>,
    ) -> Result<()> {
        let Batch {
            stream,
            searching,
            resident,
            ..
        } = self.batch;
        let (count, first, info) = (self.queries.len(), self.queries.start, stream.gpu().info());
        let (columns, search) = (&resident.columns, &searching.request.search);
        let (parents, depth) = (walk.parents(), walk.depth(operands.centres.count));
        let (step, is_half, crew) = (
            parents * DEGREE,
            self.batch.scores_halves(walk),
            self.batch.crew(walk, count),
        );
        // The table must hold a list and a step. With this much more, it is seldom cleared.
        let slots = 4 * walk.size + step + 640;
        let table_words = 2 * walk.size + step + slots + (step + parents).div_ceil(2);
        let query_bytes = usize::from(is_half) * columns.operand.halves.slices() * SLICE * 4;
        let is_spilled =
            STATIC_SHARED_BYTES + query_bytes + 8 * table_words > info.shared_memory_per_block;
        // Small blocks wait least at barriers, and large ones finish a few queries soonest.
        let threads = match count <= 2 * info.multiprocessors {
            true => MOST_THREADS,
            false => (step / 2).next_power_of_two().clamp(64, MOST_THREADS),
        };
        let owners = match is_spilled {
            true => count
                .min(2 * info.multiprocessors)
                .min((stream.available_memory() / 16 / table_words).max(1)),
            false => count,
        };
        // A crew's blocks do not end together, so they cannot go on to share their tables with another query.
        let crew = if owners < count { 1 } else { crew };
        let board_words = 2 + step;
        let scratch = is_spilled
            .then(|| stream.alloc::<u64>(owners * table_words))
            .transpose()?;
        let boards = (crew > 1)
            .then(|| stream.zeros::<u64>(count * board_words))
            .transpose()?;
        let (_probing, probes) = self.nearest_lists(operands.centres, depth)?;
        let (entries, counts) = (
            stream.alloc::<u64>(count * walk.window)?,
            stream.zeros::<u32>(count)?,
        );
        let candidates = CandidatesArgument {
            buffers: [
                entries.at(0),
                counts.at(0),
                self.batch.thresholds(first),
                self.batch.norms(first),
            ],
            capacity: walk.window as u32,
            slots: count as u32,
        };
        let job = Walking {
            halves: columns.operand.halves.halves(),
            query_halves: self.batch.halves.halves_from(first),
            values: resident.raw.values().at(0),
            queries: self.batch.values(first),
            rows: columns.rows.at(0),
            links: operands.links.at(0),
            biases: columns.operand.biases.at(0),
            masked: at(operands.masked, 0),
            starts: columns.lists.starts.at(0),
            probes,
            hidden: at(operands.hidden, first),
            scratch: at(scratch.as_ref(), 0),
            boards: at(boards.as_ref(), 0),
            p: search.metric.p().unwrap_or(0.0),
            dim: searching.index.dim as u32,
            slices: columns.operand.halves.slices() as u32,
            depth: depth as u32,
            size: walk.size as u32,
            parents: parents as u32,
            slots: slots as u32,
            k: search.k as u32,
            crew: crew as u32,
            scratch_words: table_words as u32,
            board_words: board_words as u32,
        };
        let program = program(search.metric, self.batch.elements(), is_half, is_spilled);
        let shared = query_bytes + usize::from(!is_spilled) * 8 * table_words;
        // SAFETY: every link is a column, each owner has room for its tables and each query for its board
        // and its window, and the table of columns that were met can hold a list and a step.
        unsafe {
            stream.launch(
                stream.kernel(&program, "walk")?,
                Launch::new(owners * crew, threads).shared(shared),
                &[&job, &candidates],
            )
        }?;
        self.finish_listed(Target::new(columns, None), candidates, answer)
    }
}

/// Null if there is no buffer.
fn at<T>(buffer: Option<&Buffer<T>>, index: usize) -> DevicePtr {
    buffer.map(|buffer| buffer.at(index)).unwrap_or_default()
}
