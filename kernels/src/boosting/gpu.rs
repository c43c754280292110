//! Growing trees on the GPU. The host queues each step for the most nodes that a level can have,
//! and the kernels read how many there are, so nothing waits until the trees are fetched.

use super::bins::LANES;
use super::split::with_constants;
use super::train::{Learner, Problem, TREES_PER_FETCH};
use super::tree::{Limits, Node};
use super::{Form, Objective};
use crate::Result;
use crate::device::{Argument, Buffer, DevicePtr, Kernel, Launch, Program, Source, Stream};

const HEADERS: &[(&str, &str)] = &[
    ("tree.cuh", include_str!("tree.cuh")),
    ("loss.cuh", include_str!("loss.cuh")),
];
static ROWS: Source = Source {
    name: "boosting_rows",
    code: include_str!("rows.cu"),
    headers: HEADERS,
};
static HISTOGRAM: Source = Source {
    name: "boosting_histogram",
    code: include_str!("histogram.cu"),
    headers: HEADERS,
};
static GROW: Source = Source {
    name: "boosting_grow",
    code: include_str!("grow.cu"),
    headers: HEADERS,
};

const THREADS: usize = 256;
const HISTOGRAM_THREADS: usize = 512;
/// The rows of a block of `route`.
const ROUTE_ROWS: usize = 8 * THREADS;
/// Values are uploaded and binned in parts of about this size.
const UPLOAD_BYTES: usize = 128 << 20;
const CANDIDATE_WORDS: usize = 11;

/// What the kernels are specialised for.
#[derive(Clone, Copy)]
struct Shape {
    objective: Objective,
    is_constant: bool,
    width: usize,
    is_single: bool,
    /// The bytes of a node's number.
    id_bytes: usize,
}

impl Shape {
    fn planes(self) -> usize {
        if self.is_constant { 2 } else { 3 }
    }

    fn program(self, source: &'static Source) -> Program {
        let program = Program::new(source).define("CONSTANT_HESSIAN", u8::from(self.is_constant));
        program.define("BINS", self.width).option("--fmad=false")
    }

    fn grow(self) -> Program {
        with_constants(self.program(&GROW))
    }

    fn rows(self) -> Program {
        let program = self
            .program(&ROWS)
            .define("OBJECTIVE", self.objective.name());
        let program = program.define("NODE_ID", format_args!("u{}", 8 * self.id_bytes));
        program.define("VALUE", if self.is_single { "float" } else { "double" })
    }

    /// The shared memory that hessians would take lets a third block run on each multiprocessor.
    fn resident(self, planes: (usize, usize)) -> usize {
        if planes.1 - planes.0 < 3 { 3 } else { 2 }
    }

    fn histogram(self, planes: (usize, usize)) -> Program {
        let program = self
            .program(&HISTOGRAM)
            .define("FIRST_PLANE", planes.0)
            .define("END_PLANE", planes.1);
        program
            .define("THREADS", HISTOGRAM_THREADS)
            .define("RESIDENT", self.resident(planes))
    }
}

pub(super) fn programs() -> Vec<Program> {
    let shape = |objective, is_constant, width| Shape {
        objective,
        is_constant,
        width,
        is_single: is_constant,
        id_bytes: 2,
    };
    let (constant, general) = (
        shape(Objective::Regression, true, 256),
        shape(Objective::Binary, false, 16),
    );
    let all = [constant, general].map(|shape| {
        [
            shape.rows(),
            shape.histogram((0, shape.planes())),
            shape.grow(),
        ]
    });
    [
        all.as_flattened(),
        &[
            shape(Objective::Multiclass, false, 64).rows(),
            general.histogram((2, 3)),
        ],
    ]
    .concat()
}

pub(super) struct GpuLearner<'a> {
    stream: &'a Stream,
    problem: &'a Problem<'a>,
    shape: Shape,
    rows: u64,
    row_kernels: Program,
    grow_kernels: Program,
    /// One for each pass over the listed rows.
    histogram_passes: Vec<(Kernel, Launch)>,
    bins: Buffer<u8>,
    features: Buffer<[u32; 2]>,
    labels: Buffer<f64>,
    weights: Option<Buffer<f64>>,
    scores: Buffer<f64>,
    slopes: Buffer<f32>,
    largest: Buffer<[u32; 2]>,
    row_nodes: Buffer<u8>,
    entries: Buffer<u32>,
    levels: Buffer<[u32; 3]>,
    /// The root's, then those of odd levels and of even ones, in turn.
    pairs: [Buffer<[u32; 5]>; 3],
    /// Those of even levels and of odd ones.
    histograms: [Buffer<i64>; 2],
    candidates: Buffer<[u64; CANDIDATE_WORDS]>,
    trees: Buffer<Node>,
    tree_nodes: usize,
    finished: usize,
}

impl<'a> GpuLearner<'a> {
    pub(super) fn new(stream: &'a Stream, problem: &'a Problem<'a>) -> Result<Self> {
        let (options, rows, features) =
            (problem.options, problem.values.rows(), problem.bins.len());
        let (depth, classes, blocks) = (
            options.max_depth,
            options.num_class,
            problem.feature_blocks(),
        );
        let tree_nodes = (0..=depth).map(|depth| problem.level_nodes(depth)).sum();
        let shape = Shape {
            objective: options.objective,
            is_constant: problem.has_constant_hessian(),
            width: problem.width(),
            is_single: problem.values.is_single(),
            id_bytes: if tree_nodes <= 1 << 16 { 2 } else { 4 },
        };
        let (plane_bytes, gpu) = (shape.width * LANES * 4, stream.gpu().info());
        let fits = shape.planes() * plane_bytes <= gpu.shared_memory_per_block
            && options.form != Form::TwoPasses;
        let passes = if fits {
            vec![(0, shape.planes())]
        } else {
            vec![(0, 2), (2, 3)]
        };
        let (row_kernels, grow_kernels) = (shape.rows(), shape.grow());
        stream.load(&[
            row_kernels.clone(),
            grow_kernels.clone(),
            shape.histogram(passes[0]),
        ])?;
        let pass = |planes: (usize, usize)| {
            // With several blocks of features, more and smaller shares even out the last wave.
            let shares =
                (gpu.multiprocessors * shape.resident(planes) * blocks.min(4) / blocks).max(1);
            let launch = Launch::new((shares, blocks), HISTOGRAM_THREADS)
                .shared((planes.1 - planes.0) * plane_bytes);
            Ok((
                stream.kernel(&shape.histogram(planes), "build_histograms")?,
                launch,
            ))
        };
        let node_cells = blocks * shape.planes() * shape.width * LANES;
        let histograms = |parity| {
            let deepest = (0..depth).rfind(|depth| depth % 2 == parity);
            stream.alloc(deepest.map_or(0, |depth| problem.level_nodes(depth)) * node_cells)
        };
        let kinds = problem
            .bins
            .iter()
            .map(|bins| [bins.count() as u32, bins.is_categorical.into()]);
        let mut levels = vec![[0; 3]; depth + 1];
        levels[0] = [0, 1, rows as u32];
        let pairs = || stream.alloc(problem.level_nodes(depth));
        let learner = Self {
            stream,
            problem,
            shape,
            rows: rows as u64,
            row_kernels,
            grow_kernels,
            histogram_passes: passes.into_iter().map(pass).collect::<Result<_>>()?,
            bins: stream.alloc(blocks * rows * LANES)?,
            features: stream.upload(&kinds.collect::<Vec<_>>())?,
            labels: problem.targets.upload_column(stream, 0)?,
            weights: (problem.targets.columns() > 1)
                .then(|| problem.targets.upload_column(stream, 1))
                .transpose()?,
            scores: stream.alloc(classes * rows)?,
            slopes: stream.alloc(classes * rows * (shape.planes() - 1))?,
            largest: stream.alloc(classes)?,
            row_nodes: stream.alloc(rows * shape.id_bytes)?,
            entries: stream.alloc(rows * shape.planes())?,
            levels: stream.upload(&levels)?,
            pairs: [
                stream.upload(&[[0, 0, 0, rows as u32, 0]])?,
                pairs()?,
                pairs()?,
            ],
            histograms: [histograms(0)?, histograms(1)?],
            candidates: stream.zeros(problem.level_nodes(depth - 1) * features)?,
            trees: stream
                .zeros(TREES_PER_FETCH.min(options.num_iterations * classes) * tree_nodes)?,
            tree_nodes,
            finished: 0,
        };
        learner.load_rows().map(|()| learner)
    }

    fn load_rows(&self) -> Result<()> {
        let (stream, values) = (self.stream, self.problem.values);
        let cuts: Vec<f64> = self
            .problem
            .bins
            .iter()
            .flat_map(|bins| bins.padded_cuts())
            .collect();
        let (cuts, starts) = (stream.upload(&cuts)?, stream.upload(&self.problem.starts)?);
        let part_bytes = UPLOAD_BYTES.min(stream.available_memory() / 2);
        let step =
            (part_bytes / values.columns() / if self.shape.is_single { 4 } else { 8 }).max(1);
        for start in (0..values.rows()).step_by(step) {
            let len = step.min(values.rows() - start);
            let part = values.upload(stream, start..start + len, self.shape.is_single)?;
            let launch = Launch::new(
                (len.div_ceil(THREADS), self.problem.feature_blocks()),
                THREADS,
            );
            let features = values.columns() as u32;
            self.over_rows(
                "find_bins",
                launch,
                &[
                    &part,
                    &(len as u64),
                    &features,
                    &cuts,
                    &self.rows,
                    &(start as u64),
                    &self.bins,
                ],
            )?;
        }
        let len = self.scores.len();
        self.over_rows(
            "start_scores",
            Launch::covering(len, THREADS),
            &[&starts, &self.rows, &(len as u64), &self.scores],
        )
    }

    fn over_rows(&self, name: &str, launch: Launch, arguments: &[&dyn Argument]) -> Result<()> {
        self.launch(
            self.stream.kernel(&self.row_kernels, name)?,
            launch,
            arguments,
        )
    }

    fn launch(&self, kernel: Kernel, launch: Launch, arguments: &[&dyn Argument]) -> Result<()> {
        // SAFETY: only this file calls it. `new` sized each buffer for all the rows or for the most
        // nodes there can be, and a split leaves at least the least rows on each side.
        unsafe { self.stream.launch(kernel, launch, arguments) }
    }

    fn each_row(&self) -> Launch {
        Launch::covering(self.rows as usize, THREADS)
    }

    fn nodes(&self) -> DevicePtr {
        self.trees.at(self.finished * self.tree_nodes)
    }

    fn pairs(&self, depth: usize) -> &Buffer<[u32; 5]> {
        &self.pairs[if depth == 0 { 0 } else { 1 + depth % 2 }]
    }
}

impl Learner for GpuLearner<'_> {
    fn compute_gradients(&mut self) -> Result<()> {
        self.stream.fill_bytes(&self.largest, 0)?;
        let weights = self
            .weights
            .as_ref()
            .map_or(DevicePtr(0), |weights| weights.at(0));
        let classes = self.largest.len() as u32;
        let arguments: [&dyn Argument; _] = [
            &self.labels,
            &weights,
            &self.scores,
            &self.rows,
            &classes,
            &self.slopes,
            &self.largest,
        ];
        self.over_rows("gradients", self.each_row(), &arguments)
    }

    fn route(&mut self, class: usize, depth: usize) -> Result<()> {
        let slopes = self
            .slopes
            .at(class * self.slopes.len() / self.largest.len());
        let largest = self.largest.at(class);
        if depth == 0 {
            return self.over_rows(
                "list_all",
                self.each_row(),
                &[&slopes, &self.rows, &largest, &self.entries],
            );
        }
        let arguments: [&dyn Argument; _] = [
            &self.bins,
            &self.rows,
            &self.nodes(),
            &self.levels.at(depth),
            self.pairs(depth),
            &slopes,
            &largest,
            &self.row_nodes,
            &self.entries,
        ];
        self.over_rows(
            "route",
            Launch::new((self.rows as usize).div_ceil(ROUTE_ROWS), THREADS),
            &arguments,
        )
    }

    fn split(&mut self, class: usize, depth: usize) -> Result<()> {
        let (stream, features, nodes) = (
            self.stream,
            self.features.len(),
            self.problem.level_nodes(depth),
        );
        let (own, above) = (&self.histograms[depth % 2], &self.histograms[1 - depth % 2]);
        let (level, pairs, largest) = (
            self.levels.at(depth),
            self.pairs(depth),
            self.largest.at(class),
        );
        let node_cells =
            self.problem.feature_blocks() * self.shape.planes() * self.shape.width * LANES;
        stream.zero_first(own, nodes * node_cells)?;
        for &(kernel, launch) in &self.histogram_passes {
            self.launch(
                kernel,
                launch,
                &[&self.bins, &self.rows, &self.entries, &level, pairs, own],
            )?;
        }
        let limits = Limits::new(self.problem.options);
        self.launch(
            stream.kernel(&self.grow_kernels, "find_splits")?,
            Launch::new((features, nodes), self.shape.width.max(32)),
            &[
                &level,
                pairs,
                &self.features,
                above,
                own,
                &largest,
                &limits,
                &self.candidates,
            ],
        )?;
        self.launch(
            stream.kernel(&self.grow_kernels, "grow")?,
            Launch::new(1, 1_024),
            &[
                &level,
                &self.candidates,
                &(features as u32),
                &largest,
                &limits,
                &self.nodes(),
                self.pairs(depth + 1),
            ],
        )
    }

    fn finish_tree(&mut self, class: usize) -> Result<()> {
        let row_nodes = if self.problem.options.max_depth > 1 {
            self.row_nodes.at(0)
        } else {
            DevicePtr(0)
        };
        let scores = self.scores.at(class * self.rows as usize);
        self.over_rows(
            "add_leaves",
            self.each_row(),
            &[&self.bins, &self.rows, &self.nodes(), &row_nodes, &scores],
        )?;
        self.finished += 1;
        Ok(())
    }

    fn take_trees(&mut self) -> Result<Vec<Vec<Node>>> {
        let nodes = self.stream.download(&self.trees)?;
        let count = std::mem::take(&mut self.finished);
        Ok(nodes
            .chunks(self.tree_nodes)
            .take(count)
            .map(<[Node]>::to_vec)
            .collect())
    }
}
