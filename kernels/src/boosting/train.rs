//! The training loop, which both devices follow, and its trees made into a model.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::bins::{Bins, LANES, find_bins};
use super::cpu::CpuLearner;
use super::gpu::GpuLearner;
use super::loss::{has_outliers, starting_scores};
use super::model::{Missing, Rule, Split, Summary, Tree};
use super::tree::{Node, Sums};
use super::{Feature, Form, Model, Options, Table};
use crate::device::Job;
use crate::{Error, Result};

/// Trees are fetched in batches of this many, which is the only time the GPU is waited for.
pub(super) const TREES_PER_FETCH: usize = 32;
/// From this many values the GPU grows a tree sooner, by about this much for each thousand.
const GPU_VALUES: usize = 200_000;
const SAVING_PER_THOUSAND: Duration = Duration::from_nanos(300);
const MOST_HISTOGRAM_BYTES: usize = 16 << 30;

static TREES_DONE: AtomicUsize = AtomicUsize::new(0);
static TREES_WANTED: AtomicUsize = AtomicUsize::new(0);

/// The trees done and wanted by all the trainings under way in this process, if there are any.
pub fn progress() -> Option<(usize, usize)> {
    Some((TREES_DONE.load(Relaxed), TREES_WANTED.load(Relaxed))).filter(|progress| progress.1 > 0)
}

/// What to learn from. There must be at least one row and one feature.
pub struct Training<'a> {
    pub options: &'a Options,
    /// A categorical feature's values index its categories, of which it has at most [`Options::most_categories`].
    pub features: Vec<Feature>,
    pub values: &'a Table<'a>,
    /// A column of labels, and perhaps one of positive weights.
    pub targets: &'a Table<'a>,
}

/// A training with its bins and starting scores found.
pub(super) struct Problem<'a> {
    pub options: &'a Options,
    pub values: &'a Table<'a>,
    pub targets: &'a Table<'a>,
    pub bins: Vec<Bins>,
    pub starts: Vec<f64>,
    /// Gradients need more bits than the GPU's sums have room for.
    pub is_fine: bool,
}

impl Problem<'_> {
    pub(super) fn has_constant_hessian(&self) -> bool {
        self.options.form == Form::Auto
            && self.options.objective.is_quadratic()
            && !self.is_fine
            && self.targets.columns() == 1
    }

    /// The bins that each feature has room for in a histogram.
    pub(super) fn width(&self) -> usize {
        let most = self.bins.iter().map(Bins::count).max().unwrap_or(0);
        [16, 64]
            .into_iter()
            .find(|&width| most <= width)
            .unwrap_or(256)
    }

    pub(super) fn feature_blocks(&self) -> usize {
        self.bins.len().div_ceil(LANES)
    }

    /// The most nodes that a level can have.
    pub(super) fn level_nodes(&self, depth: usize) -> usize {
        (self.values.rows() / self.options.min_data_in_leaf.max(1)).clamp(1, 1 << depth)
    }
}

/// The steps of growing trees, on one device. A level is split after its rows are routed to it.
pub(super) trait Learner {
    fn compute_gradients(&mut self) -> Result<()>;
    /// Moves each row down to its node at `depth`, and lists those in the smaller of two siblings.
    fn route(&mut self, class: usize, depth: usize) -> Result<()>;
    /// Builds the histograms of the listed rows, gets their siblings' by subtraction, and splits.
    fn split(&mut self, class: usize, depth: usize) -> Result<()>;
    /// Moves each row to its leaf, and adds that to its score.
    fn finish_tree(&mut self, class: usize) -> Result<()>;
    /// The trees finished since the last call. Nodes past the last leaf mean nothing.
    fn take_trees(&mut self) -> Result<Vec<Vec<Node>>>;
}

pub fn train(job: &Job, training: Training) -> Result<Model> {
    let Training {
        options,
        mut features,
        values,
        targets,
    } = training;
    assert!(
        values.rows() > 0 && values.rows() == targets.rows() && values.columns() == features.len()
    );
    if values.rows() > i32::MAX as usize {
        return Err(Error::Invalid(format!(
            "{} rows are more than the limit of {}",
            values.rows(),
            i32::MAX
        )));
    }
    let starts = starting_scores(options, targets)?;
    let categories: Vec<_> = features
        .iter()
        .map(|feature| feature.categories.as_ref().map(Vec::len))
        .collect();
    let bins = find_bins(job, values, &categories, options.value_bins(), options.seed)?;
    let problem = Problem {
        options,
        values,
        targets,
        bins,
        starts,
        is_fine: has_outliers(options.objective, targets),
    };
    let bytes = 2
        * problem.level_nodes(options.max_depth - 1)
        * features.len()
        * problem.width()
        * size_of::<Sums>();
    if bytes > MOST_HISTOGRAM_BYTES {
        let cause = format!(
            "the histograms would take {} GB, over the limit of 16",
            bytes >> 30
        );
        return Err(Error::Invalid(format!(
            "{cause}: lower max_depth or max_bin, or raise min_data_in_leaf"
        )));
    }

    let (size, count) = (
        values.rows() * features.len(),
        options.num_iterations * options.num_class,
    );
    let thousands = if size >= GPU_VALUES {
        size / 1_000 * count
    } else {
        0
    };
    let on_cpu = || boost(job, &problem, &mut CpuLearner::new(job, &problem)?);
    let trees = job.run(
        SAVING_PER_THOUSAND * u32::try_from(thousands).unwrap_or(u32::MAX),
        |stream| {
            if problem.is_fine {
                job.count_fallback();
                return on_cpu();
            }
            boost(job, &problem, &mut GpuLearner::new(stream, &problem)?)
        },
        on_cpu,
    )?;
    for (feature, bins) in features.iter_mut().zip(&problem.bins) {
        feature.range = bins.range;
    }
    Ok(Model {
        features,
        link: options.objective.link(),
        outputs: options.num_class,
        is_average: false,
        trees,
    })
}

fn boost(job: &Job, problem: &Problem, learner: &mut dyn Learner) -> Result<Vec<Tree>> {
    let options = problem.options;
    let mut progress = Progress::new(options.num_iterations * options.num_class);
    let mut trees = Vec::new();
    for index in 0..progress.wanted {
        let class = index % options.num_class;
        if class == 0 {
            learner.compute_gradients()?;
        }
        for depth in 0..options.max_depth {
            job.check()?;
            learner.route(class, depth)?;
            learner.split(class, depth)?;
        }
        learner.finish_tree(class)?;
        progress.advance();
        if (index + 1) % TREES_PER_FETCH == 0 || index + 1 == progress.wanted {
            for nodes in learner.take_trees()? {
                // The first trees carry the starting scores.
                let start = problem.starts.get(trees.len()).copied();
                trees.push(to_tree(problem, &nodes, start)?);
            }
        }
    }
    Ok(trees)
}

fn to_tree(problem: &Problem, nodes: &[Node], start: Option<f64>) -> Result<Tree> {
    let mut tree = Tree {
        splits: vec![],
        leaves: vec![],
        shrinkage: start.map_or(problem.options.learning_rate, |_| 1.0),
    };
    // Each node's place among the splits, or the complement of its place among the leaves.
    let (mut places, mut end) = (Vec::new(), 1);
    while places.len() < end {
        let node = &nodes[places.len()];
        let summary = Summary {
            value: node.value + start.unwrap_or(0.0),
            weight: node.weight,
            count: node.count as u64,
        };
        if !summary.value.is_finite() {
            return Err(Error::Invalid(
                "the scores diverged: lower learning_rate, or raise lambda_l2".into(),
            ));
        } else if node.left == 0 {
            places.push(!(tree.leaves.len() as i32));
            tree.leaves.push(summary);
        } else {
            places.push(tree.splits.len() as i32);
            end += 2;
            let (feature, children) = (
                node.feature as usize,
                [node.left as i32, node.left as i32 + 1],
            );
            let rule = to_rule(&problem.bins[feature], node);
            tree.splits.push(Split {
                feature,
                rule,
                children,
                gain: node.gain,
                summary,
            });
        }
    }
    for split in &mut tree.splits {
        split.children = split.children.map(|child| places[child as usize]);
    }
    Ok(tree)
}

fn to_rule(bins: &Bins, node: &Node) -> Rule {
    let mut left = (1..=255)
        .filter(|&bin| node.left_bins.contains(bin))
        .map(|bin| usize::from(bin) - 1);
    if bins.is_categorical {
        let mut words = vec![0; (bins.count() - 1).div_ceil(32)];
        left.for_each(|code| words[code / 32] |= 1 << (code % 32));
        return Rule::Categories(words);
    }
    Rule::Threshold {
        value: left
            .next_back()
            .and_then(|last| bins.cuts.get(last))
            .copied()
            .unwrap_or(f64::INFINITY),
        missing: Missing::Nan,
        missing_left: node.left_bins.contains(0),
    }
}

/// One training's share of [`progress`].
struct Progress {
    done: usize,
    wanted: usize,
}

impl Progress {
    fn new(wanted: usize) -> Self {
        TREES_WANTED.fetch_add(wanted, Relaxed);
        Self { done: 0, wanted }
    }

    fn advance(&mut self) {
        self.done += 1;
        TREES_DONE.fetch_add(1, Relaxed);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        TREES_DONE.fetch_sub(self.done, Relaxed);
        TREES_WANTED.fetch_sub(self.wanted, Relaxed);
    }
}
