//! Prediction, on either device. Both add trees in the same order, so they give the same bits.

use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use super::model::Missing;
use super::{Model, Rule, Table};
use crate::Result;
use crate::device::{Argument, Buffer, Job, Launch, Program, Source, Stream};

static SOURCE: Source = Source {
    name: "boosting_forest",
    code: include_str!("forest.cu"),
    headers: &[],
};

/// Iterations are summed in groups of this many, and then the groups. The GPU takes groups side by side.
const GROUP: usize = 32;
const THREADS: usize = 256;
/// Up to this much, a block keeps its rows' values in shared memory.
const SHARED_BYTES: usize = 64 << 10;
/// Rows go to the GPU in parts of about this size.
const UPLOAD_BYTES: usize = 32 << 20;
/// The CPU walks this many rows side by side, out of a tile of rows that stays in its cache.
const SIDE_BY_SIDE: usize = 8;
const TILE: usize = 128;
/// From this many steps the GPU is sooner, by about this much for each.
const GPU_STEPS: usize = 300_000;
const SAVING_PER_STEP: Duration = Duration::from_nanos(1);

const LEAF: u32 = 1;
const NAN_LEFT: u32 = 2;
const ZERO_IS_MISSING: u32 = 4;
const CATEGORICAL: u32 = 8;
const FLAG_BITS: u32 = 4;
/// LightGBM's zero.
const TINY: f64 = 1e-35f32 as f64;

#[repr(C, align(16))]
#[derive(Clone, Copy, Pod, Zeroable)]
struct FlatNode {
    /// A threshold; a leaf's value; or the bits of where a set of categories starts, and its words.
    value: f64,
    /// The feature, above the flags.
    feature: u32,
    /// The right child follows the left.
    left: u32,
}

/// A model laid out for prediction.
pub struct Forest {
    pub model: Model,
    nodes: Vec<FlatNode>,
    sets: Vec<u32>,
    /// Each tree's root and depth.
    roots: Vec<[u32; 2]>,
}

impl Forest {
    pub fn new(model: Model) -> Self {
        let (mut nodes, mut sets, mut roots) = (Vec::new(), Vec::new(), Vec::new());
        for tree in &model.trees {
            let walk = tree.walk();
            roots.push([nodes.len() as u32, walk[walk.len() - 1].1]);
            let mut left = nodes.len() as u32 + 1;
            for (node, _) in walk {
                let Ok(split) = usize::try_from(node).map(|split| &tree.splits[split]) else {
                    nodes.push(FlatNode {
                        value: tree.leaves[!node as usize].value,
                        feature: LEAF,
                        left: 0,
                    });
                    continue;
                };
                let (value, flags) = match &split.rule {
                    Rule::Threshold { value, missing, .. } => (
                        *value,
                        ZERO_IS_MISSING * u32::from(*missing == Missing::ZeroAndNan),
                    ),
                    Rule::Categories(set) => {
                        sets.extend_from_slice(set);
                        (
                            f64::from_bits(
                                ((sets.len() - set.len()) as u64) << 32 | set.len() as u64,
                            ),
                            CATEGORICAL,
                        )
                    }
                };
                let flags = flags | (NAN_LEFT * u32::from(split.rule.sends_nan_left()));
                nodes.push(FlatNode {
                    value,
                    feature: (split.feature as u32) << FLAG_BITS | flags,
                    left,
                });
                left += 2;
            }
        }
        Self {
            model,
            nodes,
            sets,
            roots,
        }
    }

    #[inline(always)]
    fn step(&self, at: u32, value_of: impl Fn(usize) -> f64) -> u32 {
        let node = self.nodes[at as usize];
        let (value, has) = (
            value_of((node.feature >> FLAG_BITS) as usize),
            |flag: u32| node.feature & flag != 0,
        );
        let mut goes_left = (value <= node.value) | (value.is_nan() & has(NAN_LEFT));
        if has(CATEGORICAL) {
            let (start, words, code) = (
                (node.value.to_bits() >> 32) as usize,
                node.value.to_bits() as u32,
                value as u32,
            );
            goes_left = value > -1.0
                && code / 32 < words
                && self.sets[start + code as usize / 32] >> (code % 32) & 1 == 1;
        } else if has(ZERO_IS_MISSING) && value.abs() <= TINY {
            goes_left = has(NAN_LEFT);
        }
        std::hint::select_unpredictable(has(LEAF), at, node.left + u32::from(!goes_left))
    }

    fn score_on_cpu(&self, job: &Job, table: &Table) -> Result<Vec<f64>> {
        let outputs = self.model.outputs;
        let (mut scores, mut values) = (
            vec![0.0; table.rows() * outputs],
            vec![[0.0; TILE]; table.columns()],
        );
        for (tile, scores) in scores.chunks_mut(TILE * outputs).enumerate() {
            job.check()?;
            let len = scores.len() / outputs;
            (values.iter_mut().enumerate())
                .for_each(|(column, values)| table.read(column, tile * TILE, &mut values[..len]));
            for (group, output) in self
                .roots
                .chunks(GROUP * outputs)
                .flat_map(|group| (0..outputs).map(move |output| (group, output)))
            {
                let mut sums = [0.0; TILE];
                for &[root, depth] in group[output..].iter().step_by(outputs) {
                    for first in (0..len).step_by(SIDE_BY_SIDE) {
                        let mut at = [root; SIDE_BY_SIDE];
                        for _ in 0..depth {
                            for (lane, at) in at.iter_mut().enumerate() {
                                *at = self
                                    .step(*at, |feature| values[feature][(first + lane) % TILE]);
                            }
                        }
                        (sums[first..].iter_mut().zip(at))
                            .for_each(|(sum, leaf)| *sum += self.nodes[leaf as usize].value);
                    }
                }
                (scores[output..].iter_mut().step_by(outputs).zip(sums))
                    .for_each(|(score, sum)| *score += sum);
            }
        }
        Ok(scores)
    }
}

pub(super) fn program(is_single: bool, is_shared: bool) -> Program {
    let program = Program::new(&SOURCE).define("VALUE", if is_single { "float" } else { "double" });
    program
        .define("IN_SHARED", u8::from(is_shared))
        .define("THREADS", THREADS)
        .define("GROUP", GROUP)
        .define("LEAF", format_args!("{LEAF}u"))
        .define("NAN_LEFT", format_args!("{NAN_LEFT}u"))
        .define("ZERO_IS_MISSING", format_args!("{ZERO_IS_MISSING}u"))
        .define("CATEGORICAL", format_args!("{CATEGORICAL}u"))
        .define("FLAG_BITS", format_args!("{FLAG_BITS}u"))
}

/// Scores many batches by one forest, which goes to the GPU only once.
pub struct Scorer {
    pub forest: Arc<Forest>,
    on_device: Mutex<Option<Arc<DeviceForest>>>,
}

struct DeviceForest {
    nodes: Buffer<FlatNode>,
    sets: Buffer<u32>,
    roots: Buffer<[u32; 2]>,
}

impl Scorer {
    pub fn new(forest: Arc<Forest>) -> Self {
        Self {
            forest,
            on_device: Mutex::new(None),
        }
    }

    /// The prediction of each output, row by row. The table has a column for each feature.
    pub fn predict(&self, job: &Job, table: &Table) -> Result<Vec<f64>> {
        let (forest, model) = (&self.forest, &self.forest.model);
        assert_eq!(table.columns(), model.features.len());
        let steps = table.rows()
            * forest
                .roots
                .iter()
                .map(|root| root[1] as usize)
                .sum::<usize>();
        let saving = SAVING_PER_STEP
            * u32::try_from(steps).unwrap_or(u32::MAX)
            * u32::from(steps >= GPU_STEPS);
        let mut scores = job.run(
            saving,
            |stream| self.score_on_gpu(stream, table),
            || forest.score_on_cpu(job, table),
        )?;
        let iterations = if model.is_average {
            model.trees.len() / model.outputs
        } else {
            1
        };
        for scores in scores.chunks_mut(model.outputs) {
            scores
                .iter_mut()
                .for_each(|score| *score /= iterations as f64);
            model.link.apply(scores);
        }
        Ok(scores)
    }

    fn upload(&self, stream: &Stream) -> Result<Arc<DeviceForest>> {
        let mut slot = self.on_device.lock();
        if let Some(forest) = &*slot {
            return Ok(Arc::clone(forest));
        }
        let Forest {
            nodes, sets, roots, ..
        } = &*self.forest;
        let forest = DeviceForest {
            nodes: stream.upload(nodes)?,
            sets: stream.upload(sets)?,
            roots: stream.upload(roots)?,
        };
        // Other streams will read it.
        stream.synchronize()?;
        Ok(Arc::clone(slot.insert(Arc::new(forest))))
    }

    fn score_on_gpu(&self, stream: &Stream, table: &Table) -> Result<Vec<f64>> {
        let (forest, outputs, is_single) = (
            self.upload(stream)?,
            self.forest.model.outputs,
            table.is_single(),
        );
        let (trees, row_bytes) = (
            forest.roots.len(),
            table.columns() * if is_single { 4 } else { 8 },
        );
        let (groups, shared) = (
            trees.div_ceil(GROUP * outputs),
            Some(THREADS * row_bytes).filter(|&bytes| bytes <= SHARED_BYTES),
        );
        let program = program(is_single, shared.is_some());
        let step = (UPLOAD_BYTES.min(stream.available_memory() / 4)
            / (row_bytes + 8 * outputs * (groups + 1)))
            .max(1);
        let mut scores = vec![0.0; table.rows() * outputs];
        for (part, scores) in scores.chunks_mut(step * outputs).enumerate() {
            let len = scores.len() / outputs;
            let values = table.upload(stream, part * step..part * step + len, is_single)?;
            let mut sums = stream.alloc::<f64>(groups * scores.len())?;
            let launch = Launch::new((len.div_ceil(THREADS), groups, outputs), THREADS)
                .shared(shared.unwrap_or(0));
            let (rows, features, trees) = (len as u64, table.columns() as u32, trees as u32);
            let arguments: [&dyn Argument; _] = [
                &values,
                &rows,
                &features,
                &forest.nodes,
                &forest.sets,
                &forest.roots,
                &trees,
                &sums,
            ];
            // SAFETY: the model was checked when it was read, and there is a sum for each group, row and output.
            unsafe {
                stream.launch(stream.kernel(&program, "walk_trees")?, launch, &arguments)?;
                let arguments: [&dyn Argument; _] =
                    [&sums, &(scores.len() as u64), &(groups as u32)];
                stream.launch(
                    stream.kernel(&program, "add_groups")?,
                    Launch::covering(scores.len(), THREADS),
                    &arguments,
                )?;
            }
            sums.truncate(scores.len());
            stream.download_into(&sums, 0, scores)?;
        }
        Ok(scores)
    }
}
