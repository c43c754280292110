//! The rank bound on the distributions and row orders that break other digests.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Float64Array, Int32Array, RecordBatch};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::{LogNormal, Pareto, StandardNormal};

use super::oracle::{DEFAULT_CENTROIDS, Exact, double_step, fractions};
use super::{Layout, list, numbers};
use crate::suite::{Device, Result, Suite, query};

/// Makes the value of a row, given how far through the table it is.
type Draw = fn(&mut SmallRng, f64) -> f64;

const DISTRIBUTIONS: [(&str, Draw); 11] = [
    ("sorted", |_, at| (at * 10.0).exp()),
    ("reversed", |_, at| -(at * 10.0).exp()),
    ("pareto", |rng, _| {
        rng.sample(Pareto::new(1.0, 1.1).unwrap())
    }),
    ("200_decades", |rng, _| {
        10f64.powf(rng.random_range(-100.0..100.0))
    }),
    ("mostly_zeros", |rng, _| {
        if rng.random_bool(0.99) {
            0.0
        } else {
            rng.random()
        }
    }),
    ("2_clusters", |rng, _| cluster(rng, 2)),
    ("60_clusters", |rng, _| cluster(rng, 60)),
    ("drifting_clusters", |rng, at| {
        cluster(rng, 3) + (at * 20.0).floor() * 1e6
    }),
    (
        "outside_in",
        |rng, at| if rng.random() { 1.0 - at } else { at - 1.0 },
    ),
    ("rounded", |rng, _| log_normal(rng, 0.0).round()),
    ("huge", |rng, _| rng.random_range(-1.0..1.0) * 1.7e308),
];

fn cluster(rng: &mut SmallRng, clusters: u32) -> f64 {
    f64::from(rng.random_range(0..clusters)) * 1e6 + 1e-3 * rng.sample::<f64, _>(StandardNormal)
}

fn log_normal(rng: &mut SmallRng, _: f64) -> f64 {
    rng.sample(LogNormal::new(3.0, 1.5).unwrap())
}

pub fn add(suite: &mut Suite) {
    for (name, draw) in DISTRIBUTIONS {
        suite.on_each_device(
            &format!("percentile::rank_bound::{name}"),
            async move |device| {
                // The larger size is past every buffer, so that partial digests are cut and merged.
                rank_bound(device, &Sample::new(1_000_000, draw)?).await?;
                rank_bound(device, &Sample::new(5_000_000, draw)?).await
            },
        );
    }
    suite.on_each_device("percentile::smooth_data", smooth_data);
    suite.on_each_device("percentile::repeatable_bits", repeatable_bits);
}

/// The column `x`, and a key `g` whose first group has about half the rows.
struct Sample {
    table: RecordBatch,
    whole: Exact,
    groups: Vec<Exact>,
}

impl Sample {
    fn new(rows: u32, draw: Draw) -> Result<Self> {
        let mut rng = SmallRng::seed_from_u64(rows.into());
        let x: Vec<f64> = (0..rows)
            .map(|i| draw(&mut rng, f64::from(i) / f64::from(rows)))
            .collect();
        let g: Vec<i32> = (0..rows)
            .map(|_| rng.random::<u8>().trailing_zeros() as i32)
            .collect();
        let mut groups = vec![Vec::new(); 9];
        for (&key, &value) in g.iter().zip(&x) {
            groups[key as usize].push(value);
        }
        let columns: [(_, ArrayRef); 2] = [
            ("g", Arc::new(Int32Array::from(g))),
            ("x", Arc::new(Float64Array::from(x.clone()))),
        ];
        Ok(Self {
            table: RecordBatch::try_from_iter(columns)?,
            whole: Exact::new(x),
            groups: groups.into_iter().map(Exact::new).collect(),
        })
    }
}

async fn rank_bound(device: Device, sample: &Sample) -> Result {
    let p = fractions();
    for partitions in [1, 4, 16] {
        let context = Layout::over(partitions).session(device, &sample.table)?;
        let direct = format!("approx_percentile(x, {p:?})");
        let digest = |centroids| format!("tdigest_percentile(tdigest(x, {centroids}), {p:?})");
        for (call, centroids, grouped) in [
            (&direct, DEFAULT_CENTROIDS, false),
            (&direct, DEFAULT_CENTROIDS, true),
            (&digest(DEFAULT_CENTROIDS), DEFAULT_CENTROIDS, false),
            (&digest(50), 50, true),
        ] {
            let (grouping, groups) = match grouped {
                true => ("GROUP BY g ORDER BY g", sample.groups.as_slice()),
                false => ("", std::slice::from_ref(&sample.whole)),
            };
            let answer = query(&context, &format!("SELECT {call} FROM t {grouping}")).await?;
            assert_eq!(answer.num_rows(), groups.len());
            for (row, exact) in groups.iter().enumerate() {
                let estimates = list(answer.column(0), row)?;
                exact
                    .check(&p, &estimates, centroids, double_step)
                    .map_err(|failure| {
                        format!("{call:.24}... {grouping} at {partitions} partitions: {failure:?}")
                    })?;
            }
        }
    }
    Ok(())
}

/// At the default size, on a million rows of smooth data, the rank error is under 0.02%.
async fn smooth_data(device: Device) -> Result {
    let p = fractions();
    let draws: [Draw; 3] = [
        log_normal,
        |rng, _| rng.random(),
        |rng, _| rng.sample(StandardNormal),
    ];
    for draw in draws {
        let sample = Sample::new(1_000_000, draw)?;
        let context = Layout::over(4).session(device, &sample.table)?;
        let sql = format!(
            "SELECT approx_percentile(x, {p:?}), tdigest_percentile(tdigest(x), {p:?}) FROM t"
        );
        for column in query(&context, &sql).await?.columns() {
            for (&p, estimate) in p.iter().zip(list(column, 0)?) {
                let error = sample.whole.rank_error(p, estimate);
                assert!(error < 0.0002, "rank error {error} at p = {p}");
            }
        }
    }
    Ok(())
}

/// Equal batches, partitions and device give equal bits, in whatever order the partitions finish.
async fn repeatable_bits(device: Device) -> Result {
    let sample = Sample::new(10_000_000, log_normal)?;
    let context = Layout::over(7).session(device, &sample.table)?;
    for sql in [
        "SELECT approx_percentile(x, 0.37), tdigest(x) FROM t",
        "SELECT approx_percentile(x, 0.37), tdigest(x) FROM t GROUP BY g ORDER BY g",
        "SELECT approx_percentile(x, 0.37), tdigest(x), count(*) FROM t GROUP BY ROLLUP (g) ORDER BY g",
        "SELECT tdigest_percentile(d, 0.37), d FROM (SELECT tdigest_merge(d) AS d FROM \
         (SELECT tdigest(x) AS d FROM t GROUP BY g))",
    ] {
        let first = query(&context, sql).await?;
        assert!(
            numbers(first.column(0))?
                .iter()
                .all(|v| (5.0..30.0).contains(v))
        );
        for _ in 0..3 {
            assert!(
                query(&context, sql).await? == first,
                "the answers differ: {sql}"
            );
        }
    }
    Ok(())
}
