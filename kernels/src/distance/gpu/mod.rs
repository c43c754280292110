//! Distances on the GPU: of pairs, and as matrices by element-wise tiles or on tensor cores.

mod matrix;
pub(super) mod paired;
mod rows;
mod split;
mod tile;

pub use matrix::{Method, Operand};
pub use rows::DeviceRows;
pub use tile::{TileFormat, TileOperand, TileRows};

use super::Metric;
use crate::device::{Program, Source};
use crate::primitives::product::{self, Product};
use crate::vectors::Element;

/// The entry for [`Source::headers`] that has `pair_distance`.
pub const PAIR_HEADER: (&str, &str) = ("pair.cuh", include_str!("../pair.cuh"));
/// The entry that has the metrics' structs. It needs [`PAIR_HEADER`].
pub const METRICS_HEADER: (&str, &str) = ("metrics.cuh", include_str!("../metrics.cuh"));
/// The entry that has `distance_tile`. It needs [`METRICS_HEADER`] and [`TileFormat::specialise`].
pub const TILE_HEADER: (&str, &str) = ("tile.cuh", include_str!("../tile.cuh"));

const CELLS_HEADER: (&str, &str) = ("cells.cuh", include_str!("cells.cuh"));
const BLOCK: usize = 256;

const fn source(name: &'static str, code: &'static str) -> Source {
    Source {
        name,
        code,
        headers: &[
            PAIR_HEADER,
            METRICS_HEADER,
            TILE_HEADER,
            CELLS_HEADER,
            product::HEADER,
        ],
    }
}

/// The lanes that share a pair of this length: enough to read whole sectors, few enough to stay busy.
fn lanes(dim: usize) -> usize {
    match dim {
        ..16 => 1,
        16..1024 => 8,
        1024.. => 32,
    }
}

/// Specialises a source that calls `pair_distance`.
fn pair_program(
    source: &'static Source,
    metric: Metric,
    [left, right]: [Element; 2],
    dim: usize,
) -> Program {
    Program::new(source)
        .define("METRIC", metric.cuda_type())
        .define("LEFT", left.cuda_type())
        .define("RIGHT", right.cuda_type())
        .define("PAIR_LANES", lanes(dim))
}

/// Both forms of every metric, and each other kernel and element type at least once.
pub fn programs() -> Vec<Program> {
    let mut programs = Vec::new();
    let elements = Element::ALL.iter().cycle();
    for (&metric, &element) in Metric::ALL.iter().zip(elements) {
        programs.push(paired::program(metric, [element, Element::F64], 100));
        let format = TileFormat::new(metric, 100, [element; 2]);
        programs.extend([format.program(element), matrix::tiled_program(format)]);
    }
    programs.push(matrix::refine_program(Metric::Cosine, [Element::F32; 2], 3));
    for metric in [Metric::Correlation, Metric::Dot] {
        programs.extend([
            split::program(metric, Product::Native, Some(Element::F16)),
            split::program(metric, Product::Native, None),
        ]);
    }
    programs
}
