//! The kernels of the index, and their constants.

use crate::Result;
use crate::device::{Kernel, Program, Source, Stream};
use crate::distance::Metric;
use crate::distance::gpu::{METRICS_HEADER, PAIR_HEADER};
use crate::index::clusters::image_metric;
use crate::index::kmeans::{CROWDED, DRAWS, NUDGE, STARVED};
use crate::index::walk;
use crate::neighbors::bound::QUERY_SIZE;
use crate::neighbors::gpu::{
    BOUND_HEADER, CANDIDATES_HEADER, PACKING_HEADER, SELECT_HEADER, lanes,
};
use crate::primitives::product::{self, Product};
use crate::vectors::Element;

/// What `finish` gives in place of a count: for a query that is no valid vector, and for one that had
/// more candidates than room.
pub(super) const INVALID: u32 = u32::MAX;
pub(super) const OVERFLOWED: u32 = u32::MAX - 1;

static PACK: Source = source("index_pack", include_str!("pack.cu"));
static KMEANS: Source = source("index_kmeans", include_str!("kmeans.cu"));
static PROBE: Source = source("index_probe", include_str!("probe.cu"));
static SCORE: Source = source("index_score", include_str!("score.cu"));
static FINISH: Source = source("index_finish", include_str!("finish.cu"));

pub(super) const fn source(name: &'static str, code: &'static str) -> Source {
    Source {
        name,
        code,
        headers: &[
            PAIR_HEADER,
            METRICS_HEADER,
            product::HEADER,
            SELECT_HEADER,
            BOUND_HEADER,
            CANDIDATES_HEADER,
            PACKING_HEADER,
            ("lists.cuh", include_str!("lists.cuh")),
        ],
    }
}

fn with_dot(program: Program, metric: Metric) -> Program {
    program.define("DOT", u8::from(metric == Metric::Dot))
}

pub(super) fn pack(metric: Metric, element: Element) -> Program {
    with_dot(Product::Portable.specialise(Program::new(&PACK)), metric)
        .define("METRIC", metric.cuda_type())
        .define("IMAGE", image_metric(metric).cuda_type())
        .define("ELEMENT", element.cuda_type())
        .define("QUERY_SIZE", QUERY_SIZE)
}

pub(super) fn kmeans() -> Program {
    (Product::Native.specialise(Program::new(&KMEANS)))
        .define("STARVED", format!("{STARVED:?}f"))
        .define("CROWDED", format!("{CROWDED:?}f"))
        .define("NUDGE", format!("{NUDGE:?}f"))
        .define("DRAWS", DRAWS)
}

/// What a search's kernels are specialised by.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Variant {
    pub metric: Metric,
    /// Of the queries and of the rows.
    pub elements: [Element; 2],
    pub dim: usize,
    pub product: Product,
}

/// Looking these up takes longer than a small search, so they are kept.
#[derive(Clone, Copy)]
pub(super) struct Kernels {
    pub pack_queries: Kernel,
    pub mask: Kernel,
    pub score_centres: Kernel,
    pub select_probes: Kernel,
    pub make_bundles: Kernel,
    pub fill_bundles: Kernel,
    pub rank_lists: Kernel,
    pub score: Kernel,
    pub finish: Kernel,
}

impl Variant {
    pub fn programs(&self) -> [Program; 4] {
        let Self {
            metric,
            elements: [left, right],
            dim,
            product,
        } = *self;
        let finish = with_dot(Program::new(&FINISH), metric)
            .define("METRIC", metric.cuda_type())
            .define("LEFT", left.cuda_type())
            .define("RIGHT", right.cuda_type())
            .define("ROW_LANES", lanes(dim))
            .define("INVALID", format!("{INVALID}u"))
            .define("OVERFLOWED", format!("{OVERFLOWED}u"));
        let [probe, score] = [&PROBE, &SCORE]
            .map(|source| with_dot(product.specialise(Program::new(source)), metric));
        [pack(metric, left), probe, score, finish]
    }

    pub fn load(&self, stream: &Stream) -> Result<Kernels> {
        let programs = self.programs();
        stream.load(&programs)?;
        let [pack, probe, score, finish] = &programs;
        Ok(Kernels {
            pack_queries: stream.kernel(pack, "pack_queries")?,
            mask: stream.kernel(pack, "mask_columns")?,
            score_centres: stream.kernel(probe, "score_centres")?,
            select_probes: stream.kernel(probe, "select_probes")?,
            make_bundles: stream.kernel(probe, "make_bundles")?,
            fill_bundles: stream.kernel(probe, "fill_bundles")?,
            rank_lists: stream.kernel(probe, "rank_lists")?,
            score: stream.kernel(score, "score")?,
            finish: stream.kernel(finish, "finish")?,
        })
    }
}

/// Each kernel in each of its forms.
pub(crate) fn programs() -> Vec<Program> {
    let variant = |metric, element, dim| Variant {
        metric,
        elements: [element, Element::F32],
        dim,
        product: Product::Native,
    };
    let mut programs = vec![kmeans(), pack(Metric::Kl, Element::U8)];
    programs.extend(variant(Metric::Cosine, Element::F16, 100).programs());
    programs.extend(variant(Metric::Dot, Element::F64, 1000).programs());
    programs.extend(walk::programs());
    programs.extend([
        super::mutual::program(),
        super::walk::program(Metric::Dot, [Element::F32; 2], true, false),
        super::walk::program(Metric::BitHamming, [Element::U8; 2], false, true),
    ]);
    programs
}
