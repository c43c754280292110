//! The objectives: their labels, starting scores and gradients. `loss.cuh` has the GPU's form.

use rayon::prelude::*;

use super::{Objective, Options, Table};
use crate::{Error, Result};

/// Gradients are kept in single precision, which this leaves room in.
const LARGEST: f64 = 1e18;
const BLOCK: usize = 8_192;
/// No class starts out as quite impossible.
const SMALLEST_SHARE: f64 = 1e-15;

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

/// Checks the labels and weights, and gives each class's starting score. `targets` has a column of
/// labels, and perhaps one of weights.
pub(super) fn starting_scores(options: &Options, targets: &Table) -> Result<Vec<f64>> {
    let classes = if options.objective == Objective::Binary {
        2
    } else {
        options.num_class
    };
    let blocks = || {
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
    };
    let widen = |a: (f64, f64), b: (f64, f64)| (a.0.max(b.0.abs()), a.1.max(b.1));
    let check =
        |largest, row| check_row(options.objective, classes, row).map(|()| widen(largest, row));
    let largest = blocks().map(|mut rows| rows.try_fold((0.0, 0.0), check));
    let (label, weight) = largest.try_reduce(|| (0.0, 0.0), |a, b| Ok(widen(a, b)))?;

    // Sums in fixed point, whose order cannot matter: the weight of each class, then of the labels.
    let fixed = |share: f64| i128::from((share * 2f64.powi(62)) as i64);
    let add = |mut sums: Vec<i128>, row: (f64, f64)| {
        let class = if options.objective == Objective::Regression {
            0
        } else {
            row.0 as usize
        };
        sums[class] += fixed(row.1 / weight);
        sums[classes] += fixed(row.1 / weight * (row.0 / label));
        sums
    };
    let sums = blocks().map(|rows| rows.fold(vec![0; classes + 1], add));
    let sums = sums.reduce(
        || vec![0; classes + 1],
        |a, b| a.iter().zip(b).map(|(a, b)| a + b).collect(),
    );
    let share = |sum: &i128| *sum as f64 / sums[..classes].iter().sum::<i128>() as f64;
    let log_share = |sum: &i128| share(sum).max(SMALLEST_SHARE).ln();
    Ok(match options.objective {
        Objective::Regression => vec![share(&sums[classes]) * label],
        Objective::Binary => vec![log_share(&sums[1]) - log_share(&sums[0])],
        Objective::Multiclass => sums[..classes].iter().map(log_share).collect(),
    })
}

fn check_row(objective: Objective, classes: usize, (label, weight): (f64, f64)) -> Result<()> {
    let is_class = label >= 0.0 && label < classes as f64 && label as u32 as f64 == label;
    let cause = match objective {
        _ if !(weight > 0.0 && weight <= LARGEST) => {
            format!("a weight must be from 0 to {LARGEST:e}, but one is {weight}")
        }
        Objective::Regression if label.abs() <= LARGEST => return Ok(()),
        Objective::Regression => {
            format!("a label must be a number within ±{LARGEST:e}, but one is {label}")
        }
        _ if is_class => return Ok(()),
        _ => format!(
            "the objective '{}' needs labels that are whole numbers from 0 to {}, but one is {label}",
            objective.name(),
            classes - 1
        ),
    };
    Err(Error::Invalid(cause))
}
