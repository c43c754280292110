//! Times training and prediction without SQL: `cargo bench -p datafusion-cuda-kernels --bench boosting -- [gpu|cpu]`.
//!
//! `ROWS`, `FEATURES` and `TREES` set the size. Fits of one tree warm up, and show the cost of starting.

use std::env;
use std::sync::Arc;
use std::time::Instant;

use datafusion_cuda_kernels::Result;
use datafusion_cuda_kernels::boosting::{
    Feature, Forest, Form, Objective, Options, Scorer, Table, Training, train,
};
use datafusion_cuda_kernels::device::{Job, Placement};
use datafusion_cuda_kernels::vectors::Values;
use rand::prelude::*;
use rand_distr::StandardNormal;
use rayon::prelude::*;

const BATCH: usize = 8_192;

fn main() -> Result<()> {
    let placement = env::args()
        .find_map(|word| word.parse().ok())
        .unwrap_or(Placement::Gpu);
    let size = |name, default: usize| {
        env::var(name)
            .ok()
            .and_then(|text| text.parse().ok())
            .unwrap_or(default)
    };
    let (rows, features, trees) = (
        size("ROWS", 10_000_000),
        size("FEATURES", 28),
        size("TREES", 100),
    );
    let batches: Vec<_> = (0..rows.div_ceil(BATCH))
        .into_par_iter()
        .map(|index| batch(index, features))
        .collect();
    println!(
        "{} rows x {features}, {trees} trees of depth 8, {placement}",
        batches.len() * BATCH
    );
    let (values, mut expected) = (view(&batches, 0..features), None);
    for (objective, form) in [
        (Objective::Regression, Form::Auto),
        (Objective::Regression, Form::General),
        (Objective::Binary, Form::Auto),
    ] {
        let label = features + usize::from(objective == Objective::Binary);
        let (job, targets) = (Job::on(placement), view(&batches, label..label + 1));
        let fit = |num_iterations| -> Result<_> {
            let options = Options {
                objective,
                form,
                num_iterations,
                max_depth: 8,
                max_bin: 256,
                ..Options::default()
            };
            let (start, features) = (Instant::now(), vec![Feature::default(); features]);
            let model = train(
                &job,
                Training {
                    options: &options,
                    features,
                    values: &values,
                    targets: &targets,
                },
            )?;
            Ok((model, start.elapsed().as_secs_f64() * 1e3))
        };
        fit(1)?;
        let ((_, first), (model, all)) = (fit(1)?, fit(trees)?);
        match form {
            Form::General => assert!(expected.as_ref() == Some(&model), "the forms disagree"),
            _ => expected = Some(model.clone()),
        }
        let scorer = Scorer::new(Arc::new(Forest::new(model)));
        let sample = view(
            &batches[..batches
                .len()
                .min(if placement == Placement::Cpu { 4 } else { 122 })],
            0..features,
        );
        scorer.predict(&job, &sample)?;
        let start = Instant::now();
        scorer.predict(&job, &sample)?;
        let (predicting, peak) = (
            start.elapsed().as_secs_f64() * 1e3,
            job.budget().peak() >> 20,
        );
        let each = (all - first) / (trees - 1).max(1) as f64;
        println!(
            "{objective:?} {form:?}: {all:.0} ms, {first:.0} to the first tree, {each:.2} a tree, {peak} MiB on the device; \
             predicting {} rows {predicting:.1} ms",
            sample.rows()
        );
    }
    Ok(())
}

/// Columns of features, then a noisy non-linear target, then its sign.
fn batch(seed: usize, features: usize) -> Vec<Vec<f32>> {
    let mut rng = SmallRng::seed_from_u64(seed as u64);
    let mut column = |_| (0..BATCH).map(|_| rng.sample(StandardNormal)).collect();
    let mut columns: Vec<Vec<f32>> = (0..=features).map(&mut column).collect();
    let target = |row: usize| {
        let term = |index: usize| {
            columns[index][row].clamp(-1.0, 1.0) * (0.3 + columns[(index * 7 + 3) % features][row])
        };
        (0..features.min(28)).map(term).sum::<f32>() / 4.0 + 0.3 * columns[features][row]
    };
    columns[features] = (0..BATCH).map(target).collect();
    columns.push(
        columns[features]
            .iter()
            .map(|&target| f32::from(target > 0.0))
            .collect(),
    );
    columns
}

fn view(batches: &[Vec<Vec<f32>>], columns: std::ops::Range<usize>) -> Table<'_> {
    Table::new(
        batches
            .iter()
            .map(|batch| {
                batch[columns.clone()]
                    .iter()
                    .map(|column| Values::F32(column))
                    .collect()
            })
            .collect(),
    )
}
