//! Times a 16,384 x 16,384 distance matrix at 256 dimensions, with rows and result on the GPU.
//! Arguments choose metrics by name; `--seed=N` changes the rows.
//!
//! The time includes preparing both operands and refining. A sample of cells is checked first.

use std::time::Instant;

use datafusion_cuda_kernels::Result;
use datafusion_cuda_kernels::device::{Job, Placement, Stream};
use datafusion_cuda_kernels::distance::gpu::{DeviceRows, Method, Operand};
use datafusion_cuda_kernels::distance::{Metric, Order, centre};
use datafusion_cuda_kernels::vectors::{Matrix, Values};
use rand::prelude::*;
use rand_distr::StandardNormal;

const ROWS: usize = 16_384;
const DIM: usize = 256;
const RUNS: usize = 7;

fn main() -> Result<()> {
    let (flags, names): (Vec<_>, Vec<_>) = std::env::args()
        .skip(1)
        .partition(|arg| arg.starts_with("--"));
    let seed = flags
        .iter()
        .find_map(|flag| flag.strip_prefix("--seed=")?.parse().ok());
    let mut rng = StdRng::seed_from_u64(seed.unwrap_or(0));
    let (uniform, clustered) = (uniform(&mut rng), clustered(&mut rng));
    let stream = Job::on(Placement::Gpu).stream()?;

    println!(
        "{:<18}  uniform ms worst error clusters ms worst error",
        "metric"
    );
    for &metric in Metric::ALL
        .iter()
        .chain(&[Metric::Minkowski(Order::new(2.5)?)])
    {
        if names.is_empty() || names.iter().any(|name| name == metric.name()) {
            print!("{:<18}", metric.to_string());
            for values in [&uniform, &clustered] {
                let (millis, error) = matrix_millis(&stream, metric, &rows_for(metric, values))?;
                print!("{millis:>12.2}{error:>12.1e}");
            }
            println!();
        }
    }
    Ok(())
}

/// Uniform values, each row scaled to sum 1.
fn uniform(rng: &mut StdRng) -> Vec<f32> {
    let mut values: Vec<f32> = (0..ROWS * DIM).map(|_| rng.random()).collect();
    for row in values.chunks_mut(DIM) {
        let sum: f32 = row.iter().sum();
        row.iter_mut().for_each(|value| *value /= sum);
    }
    values
}

/// 64 clusters so tight that a product cannot tell their rows apart, so 1 cell in 64 is refined.
fn clustered(rng: &mut StdRng) -> Vec<f32> {
    let centres = uniform(rng);
    let mut values = Vec::new();
    for _ in 0..ROWS {
        let centre = &centres[rng.random_range(0..64) * DIM..][..DIM];
        values.extend(
            centre
                .iter()
                .map(|value| value * (1.0 + 0.01 * rng.sample::<f32, _>(StandardNormal))),
        );
    }
    values
}

fn rows_for(metric: Metric, values: &[f32]) -> Matrix {
    let bytes: Vec<u8> = values.iter().map(|value| value.to_bits() as u8).collect();
    let (values, dim) = match metric {
        Metric::Haversine => (Values::F32(&values[..2 * ROWS]), 2),
        Metric::BitHamming => (Values::U8(&bytes), DIM),
        _ => (Values::F32(values), DIM),
    };
    let mut matrix = Matrix::new(values.element(), dim);
    matrix.push(values);
    matrix
}

fn median_seconds(mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut times = [0.0; RUNS];
    for time in &mut times {
        let start = Instant::now();
        run()?;
        *time = start.elapsed().as_secs_f64();
    }
    times.sort_by(f64::total_cmp);
    Ok(times[RUNS / 2])
}

/// The rows against themselves in reverse: the time, and the worst relative error of the sample.
fn matrix_millis(stream: &Stream, metric: Metric, rows: &Matrix) -> Result<(f64, f64)> {
    let (dim, rows) = (rows.dim(), rows.vectors());
    let element = rows.element();
    let queries = DeviceRows::upload(stream, element, (ROWS, dim), |row| rows.row(ROWS - 1 - row))?;
    let base = DeviceRows::upload(stream, element, (ROWS, dim), |row| rows.row(row))?;
    let method = Method::choose(metric, dim, [element; 2]);
    let matrix = || {
        Operand::new(stream, metric, method, &base, &centre(metric, &rows))?
            .distances(stream, &queries, &base)
    };

    let (cells, mut run, mut worst) = (matrix()?, vec![0.0; ROWS], 0.0f64);
    for query in [0, 4321, ROWS - 1] {
        stream.download_into(&cells, query * ROWS, &mut run)?;
        for (&cell, row) in run.iter().zip(rows.rows()) {
            let exact = metric
                .distance(rows.row(ROWS - 1 - query), row)?
                .expect("the rows are valid");
            let error = if f64::from(cell) == exact {
                0.0
            } else {
                (f64::from(cell) / exact - 1.0).abs()
            };
            assert!(error <= 1e-4, "{metric}: {cell}, not {exact}");
            worst = worst.max(error);
        }
    }
    drop(cells);
    Ok((
        median_seconds(|| matrix().and_then(|_| stream.synchronize()))? * 1e3,
        worst,
    ))
}
