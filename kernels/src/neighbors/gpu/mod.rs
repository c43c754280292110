//! The exact search on the GPU.
//!
//! The base is taken in blocks that fit the device, and a block is scanned while it is still arriving.
//! Nothing but the host's lists of best matches carries over between blocks.

mod block;
mod measure;
mod mirror;
mod operand;
mod scan;

use super::exact::Batch;
use super::{Group, overlap, pieces};
use crate::Result;
use crate::device::{Program, Source, Stream};
use crate::distance::Metric;
use crate::distance::gpu::{METRICS_HEADER, PAIR_HEADER, TILE_HEADER, TileFormat};
use crate::primitives::product::{self, Product};
use crate::vectors::Element;
use block::Block;
pub(crate) use mirror::{Mirror, Placed};
use operand::Operand;
pub(crate) use operand::{Packing, scan_program};
pub(crate) use scan::CandidatesArgument;

/// The most that candidates may take, and again the most that their distances may.
const SCRATCH_BYTES: usize = 1 << 30;
/// The threads of a block that owns one query or one list.
const QUERY_THREADS: usize = 128;
const THREADS: usize = 256;

/// Searches for a batch, and says which of its queries are valid. A base that fits is left in
/// `resident`, and `invalid_rows` is set once the whole base has been seen.
pub(super) fn search(
    stream: &Stream,
    batch: &Batch<'_>,
    resident: &mut Option<Resident>,
    invalid_rows: &mut Option<Vec<usize>>,
) -> Result<Vec<bool>> {
    let Batch {
        search, base, dim, ..
    } = *batch;
    let queries = Block::upload(
        stream,
        search.metric,
        batch.queries,
        0..batch.queries.len(),
        dim,
        |_| Ok(()),
    )?;
    let mut valid_queries = vec![true; batch.queries.len()];
    queries
        .invalid_rows()?
        .into_iter()
        .for_each(|query| valid_queries[query] = false);
    let gpu = Gpu {
        stream,
        batch,
        queries,
        valid_queries,
    };
    if let Some(Resident { block, operand }) = resident {
        gpu.search(block, operand)?;
        return Ok(gpu.valid_queries);
    }

    let available = stream.available_memory();
    let room = available - (available / 2).min(3 * SCRATCH_BYTES);
    let row_bytes = dim * base.element().size() + Operand::row_bytes(batch) + 1;
    let mut invalid = Vec::new();
    for rows in pieces(0..base.len(), (room / row_bytes).max(1)) {
        // This operand is not kept: one made in a single part needs fewer rounds.
        let block = Block::upload(stream, search.metric, base, rows, dim, |block| {
            gpu.search(block, &mut None)
        })?;
        invalid.extend(block.invalid_rows()?);
        if block.rows.len() == base.len() {
            *resident = Some(Resident {
                block,
                operand: None,
            });
        }
    }
    *invalid_rows = Some(invalid);
    Ok(gpu.valid_queries)
}

/// A whole base on the device, and the operand that was last made from it.
pub(super) struct Resident {
    block: Block,
    operand: Option<Operand>,
}

/// A batch of queries on the device.
struct Gpu<'a> {
    stream: &'a Stream,
    batch: &'a Batch<'a>,
    queries: Block,
    valid_queries: Vec<bool>,
}

impl Gpu<'_> {
    /// Large groups are scanned one by one. All the others are measured together, so many small
    /// partitions cost one launch.
    fn search(&self, block: &Block, operand: &mut Option<Operand>) -> Result<()> {
        let mut unscanned = Vec::new();
        for group in self.batch.groups {
            let group = Group {
                rows: overlap(&group.rows, &block.rows),
                ..group.clone()
            };
            if group.rows.is_empty() || self.batch.best.is_crowded() {
                continue;
            }
            let queries = group
                .queries
                .clone()
                .filter(|&query| self.valid_queries[query]);
            let left = self.scan(
                block,
                &group,
                queries.map(|query| query as u32).collect(),
                operand,
            )?;
            unscanned.extend(left.into_iter().map(|query| (query, group.rows.clone())));
        }
        self.measure_runs(block, &unscanned)
    }

    /// The bytes that one step's buffers may take.
    fn scratch_bytes(&self) -> usize {
        SCRATCH_BYTES.min(self.stream.available_memory() / 3)
    }
}

type Header = (&'static str, &'static str);
pub(crate) const SELECT_HEADER: Header =
    ("select.cuh", include_str!("../../primitives/select.cuh"));
pub(crate) const BOUND_HEADER: Header = ("bound.cuh", include_str!("bound.cuh"));
pub(crate) const CANDIDATES_HEADER: Header = ("candidates.cuh", include_str!("candidates.cuh"));
pub(crate) const PACKING_HEADER: Header = ("packing.cuh", include_str!("packing.cuh"));

const fn source(name: &'static str, code: &'static str) -> Source {
    Source {
        name,
        code,
        headers: &[
            PAIR_HEADER,
            METRICS_HEADER,
            TILE_HEADER,
            product::HEADER,
            SELECT_HEADER,
            BOUND_HEADER,
            CANDIDATES_HEADER,
            PACKING_HEADER,
        ],
    }
}

/// The lanes that share a row of this length.
pub(crate) fn lanes(dim: usize) -> usize {
    match dim {
        ..16 => 1,
        16..256 => 8,
        256.. => 32,
    }
}

/// Each kernel in each of its forms.
pub(crate) fn programs() -> Vec<Program> {
    let format = TileFormat::new(Metric::L1, 100, [Element::F32; 2]);
    let mut programs = vec![
        block::program(Metric::Jaccard, Element::U8, 3),
        operand::tiles_program(format),
        scan::tighten_program(None),
        mirror::program(512).0,
    ];
    for (metric, element, dim) in [
        (Metric::Cosine, Element::F16, 100),
        (Metric::Dot, Element::F64, 1000),
    ] {
        programs.extend([
            block::program(metric, element, dim),
            operand::scan_program(metric, Product::Native),
            scan::tighten_program(Some(metric)),
            measure::program(metric, [Element::F32, element], dim),
        ]);
    }
    programs
}
