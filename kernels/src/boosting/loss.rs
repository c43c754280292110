//! The objectives: their labels, starting scores and gradients. A new one is added here, and as a
//! function of its name in `loss.cuh`.

use std::ops::Add;

use rayon::prelude::*;

use super::{Link, Options, Table};
use crate::primitives::buckets::offsets_of;
use crate::{Error, Result};

/// Gradients are kept in single precision, which this leaves room in.
const LARGEST: f64 = 1e18;
const BLOCK: usize = 8_192;
/// No class starts out as quite impossible.
const SMALLEST_SHARE: f64 = 1e-15;
/// Labels this many powers of two above the usual one would leave it under a few units of gradient.
const OUTLIER_BITS: usize = 17;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Objective {
    Regression,
    Binary,
    Multiclass,
}

impl Objective {
    pub(super) const ALL: [Self; 3] = [Self::Regression, Self::Binary, Self::Multiclass];

    pub fn name(self) -> &'static str {
        match self {
            Self::Regression => "regression",
            Self::Binary => "binary",
            Self::Multiclass => "multiclass",
        }
    }

    /// What turns scores into predictions. It also decides what labels are, and where scores start.
    pub(super) fn link(self) -> Link {
        match self {
            Self::Regression => Link::Identity,
            Self::Binary => Link::Sigmoid(1.0),
            Self::Multiclass => Link::Softmax,
        }
    }

    fn has_classes(self) -> bool {
        matches!(self.link(), Link::Sigmoid(_) | Link::Softmax)
    }

    /// Whether the hessian is the row's weight alone.
    pub(super) fn is_quadratic(self) -> bool {
        self == Self::Regression
    }
}

/// e^x to about 1e-12, in steps that round alike on both devices.
#[inline(always)]
fn exp(x: f64) -> f64 {
    const ROUNDER: f64 = (3u64 << 51) as f64;
    let x = x.clamp(-700.0, 700.0);
    let shifted = x * std::f64::consts::LOG2_E + ROUNDER;
    let rest = x - (shifted - ROUNDER) * std::f64::consts::LN_2;
    let mut sum = 1.0;
    for term in (1..=10).rev() {
        sum = 1.0 + sum * (rest * (1.0 / f64::from(term)));
    }
    sum * f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52)
}

/// Writes the gradient and hessian of each class and row. `scores` and `slopes` hold one class after another.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
pub(super) fn gradients(
    objective: Objective,
    labels: &[f64],
    weights: &[f64],
    scores: &[f64],
    slopes: &mut [[f32; 2]],
) {
    let (rows, classes) = (labels.len(), scores.len() / labels.len());
    let weigh = |row: usize, gradient: f64, hessian: f64| {
        let weight = if weights.is_empty() {
            1.0
        } else {
            weights[row]
        };
        [(gradient * weight) as f32, (hessian * weight) as f32]
    };
    match objective {
        Objective::Regression => {
            (0..rows).for_each(|row| slopes[row] = weigh(row, scores[row] - labels[row], 1.0))
        }
        Objective::Binary => {
            for row in 0..rows {
                let p = 1.0 / (1.0 + exp(-scores[row]));
                slopes[row] = weigh(row, p - labels[row], p * (1.0 - p));
            }
        }
        Objective::Multiclass => {
            let factor = classes as f64 / (classes - 1) as f64;
            for (row, &label) in labels.iter().enumerate() {
                let each = || (row..scores.len()).step_by(rows);
                let top = each().map(|at| scores[at]).fold(f64::MIN, f64::max);
                let sum: f64 = each().map(|at| exp(scores[at] - top)).sum();
                for (class, at) in each().enumerate() {
                    let p = exp(scores[at] - top) / sum;
                    slopes[at] = weigh(
                        row,
                        p - f64::from(label == class as f64),
                        factor * p * (1.0 - p),
                    );
                }
            }
        }
    }
}

/// The label and weight of each row. `targets` has a column of labels, and perhaps one of weights.
fn blocks(targets: &Table) -> impl ParallelIterator<Item = impl Iterator<Item = (f64, f64)>> {
    (0..targets.rows().div_ceil(BLOCK))
        .into_par_iter()
        .map(|block| {
            let len = BLOCK.min(targets.rows() - block * BLOCK);
            let mut columns = [vec![1.0; len], vec![1.0; len]];
            (0..targets.columns())
                .for_each(|column| targets.read(column, block * BLOCK, &mut columns[column]));
            let [labels, weights] = columns;
            labels.into_iter().zip(weights)
        })
}

fn add_up<T: Copy + Add<Output = T>>(a: Vec<T>, b: Vec<T>) -> Vec<T> {
    a.into_iter().zip(b).map(|(a, b)| a + b).collect()
}

/// Whether some label dwarfs the median of those that are not 0, as a stand-in such as 999999999 does.
pub(super) fn has_outliers(objective: Objective, targets: &Table) -> bool {
    if objective.has_classes() {
        return false;
    }
    let tally = |mut counts: Vec<usize>, (label, _): (f64, f64)| {
        counts[((label as f32).to_bits() >> 23) as usize % 256] += 1;
        counts
    };
    let counts = blocks(targets).map(|rows| rows.fold(vec![0; 256], tally));
    let below = offsets_of(&counts.reduce(|| vec![0; 256], add_up)[1..]);
    let total = below[below.len() - 1];
    let exponent_at = |rank: usize| below.partition_point(|&rows| rows <= rank);
    total > 0 && exponent_at(total - 1) >= exponent_at((total - 1) / 2) + OUTLIER_BITS
}

/// Checks the labels and weights, and gives each class's starting score.
pub(super) fn starting_scores(options: &Options, targets: &Table) -> Result<Vec<f64>> {
    let link = options.objective.link();
    let classes = match link {
        Link::Sigmoid(_) => 2,
        _ => options.num_class,
    };
    let widen = |a: (f64, f64), b: (f64, f64)| (a.0.max(b.0.abs()), a.1.max(b.1));
    let check =
        |largest, row| check_row(options.objective, classes, row).map(|()| widen(largest, row));
    let largest = blocks(targets).map(|mut rows| rows.try_fold((0.0, 0.0), check));
    let (label, weight) = largest.try_reduce(|| (0.0, 0.0), |a, b| Ok(widen(a, b)))?;

    // Sums in fixed point, whose order cannot matter: the weight of each class, then of the labels.
    let fixed = |share: f64| i128::from((share * 2f64.powi(62)) as i64);
    let add = |mut sums: Vec<i128>, row: (f64, f64)| {
        let class = row.0 as usize * usize::from(options.objective.has_classes());
        sums[class] += fixed(row.1 / weight);
        sums[classes] += fixed(row.1 / weight * (row.0 / label));
        sums
    };
    let sums = blocks(targets).map(|rows| rows.fold(vec![0; classes + 1], add));
    let sums = sums.reduce(|| vec![0; classes + 1], add_up);
    let share = |sum: &i128| *sum as f64 / sums[..classes].iter().sum::<i128>() as f64;
    let log_share = |sum: &i128| share(sum).max(SMALLEST_SHARE).ln();
    let mean = share(&sums[classes]) * label;
    Ok(match link {
        Link::Identity => vec![mean],
        Link::Exp => vec![mean.ln()],
        Link::Sigmoid(_) => vec![log_share(&sums[1]) - log_share(&sums[0])],
        Link::Softmax => sums[..classes].iter().map(log_share).collect(),
    })
}

fn check_row(objective: Objective, classes: usize, (label, weight): (f64, f64)) -> Result<()> {
    let is_class = label >= 0.0 && label < classes as f64 && label as u32 as f64 == label;
    let cause = match objective.has_classes() {
        _ if !(weight > 0.0 && weight <= LARGEST) => {
            format!("a weight must be from 0 to {LARGEST:e}, but one is {weight}")
        }
        false if label.abs() <= LARGEST => return Ok(()),
        false => {
            format!("a label must be a number within ±{LARGEST:e}, but one is {label}")
        }
        true if is_class => return Ok(()),
        true => format!(
            "the objective '{}' needs labels that are whole numbers from 0 to {}, but one is {label}",
            objective.name(),
            classes - 1
        ),
    };
    Err(Error::Invalid(cause))
}
