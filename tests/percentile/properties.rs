//! Every guarantee, over random types, shapes, layouts and limits. A failure prints its case.

use std::collections::BTreeMap;
use std::iter::repeat_n;
use std::ops::RangeInclusive;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Int64Type, TimeUnit};
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::oracle::{Exact, double_step};
use super::{Layout, list};
use crate::suite::{Device, Result, Suite, query};

const FRACTIONS: [f64; 11] = [
    0.0, 0.001, 0.01, 0.1, 0.25, 0.5, 0.63, 0.9, 0.99, 0.999, 1.0,
];

pub fn add(suite: &mut Suite) {
    let sizes = [
        ("small", 0..300, 1..=20_000),
        ("large", 300..324, 1_200_000..=5_000_000),
    ];
    for (name, seeds, rows) in sizes {
        suite.on_each_device(
            &format!("percentile::properties::{name}"),
            async move |device| {
                for seed in seeds.clone() {
                    let case = Case::new(seed, rows.clone());
                    let outcome = case.run(device).await;
                    outcome.map_err(|failure| format!("{case:?}\n{failure:?}"))?;
                }
                Ok(())
            },
        );
    }
}

/// A type of `x`, whole numbers that it holds exactly, and the step of its results.
type Kind = (DataType, RangeInclusive<i64>, fn(f64) -> f64);

fn kinds() -> [Kind; 12] {
    let wide = -1 << 44..=1 << 44;
    [
        (DataType::Float64, wide.clone(), double_step),
        (DataType::Float32, -1 << 24..=1 << 24, |v| {
            v.abs() * f64::from(f32::EPSILON)
        }),
        (DataType::Float16, -2048..=2048, |v| v.abs() / 1024.0 + 1e-7),
        (DataType::Int8, -128..=127, double_step),
        (DataType::UInt16, 0..=65535, double_step),
        (DataType::Int32, -1 << 31..=(1 << 31) - 1, double_step),
        (DataType::Int64, wide.clone(), double_step),
        (DataType::Decimal128(30, 2), wide.clone(), |v| {
            0.01 + double_step(v)
        }),
        (DataType::Decimal256(60, 0), wide.clone(), |_| 1.0),
        (DataType::Date32, -50_000..=50_000, |_| 1.0),
        (
            DataType::Timestamp(TimeUnit::Nanosecond, None),
            wide.clone(),
            |_| 1.0,
        ),
        (DataType::Duration(TimeUnit::Millisecond), wide, |_| 1.0),
    ]
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Order {
    Random,
    ByKey,
    ByValue,
}

#[derive(Debug)]
struct Case {
    seed: u64,
    kind: Kind,
    rows: usize,
    /// The most that there can be. Zero means no `GROUP BY`.
    groups: i64,
    key_type: DataType,
    /// Values are a uniform draw raised to this power: a high one gives a long tail and many ties.
    skew: i32,
    null_share: f64,
    order: Order,
    layout: Layout,
    centroids: usize,
    weighted: bool,
    filtered: bool,
    through_digest: bool,
    beside_count: bool,
    settings: &'static str,
    host_limit: Option<usize>,
}

fn pick<T: Clone>(rng: &mut SmallRng, choices: &[T]) -> T {
    choices.choose(rng).unwrap().clone()
}

#[derive(Clone, Copy)]
struct Row {
    key: Option<i64>,
    value: Option<i64>,
    weight: Option<i64>,
    kept: i64,
}

impl Case {
    fn new(seed: u64, rows: RangeInclusive<usize>) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let magnitudes = (*rows.start() as f64).ln()..=(*rows.end() as f64).ln();
        let rows = rng.random_range(magnitudes).exp().round() as usize;
        Self {
            seed,
            kind: kinds()[seed as usize % kinds().len()].clone(),
            rows,
            groups: pick(rng, &[0, 0, 1, 5, 70, 3000, 100_000]),
            key_type: pick(rng, &[DataType::Int32, DataType::Int64, DataType::Utf8View]),
            skew: pick(rng, &[1, 4, 40]),
            null_share: pick(rng, &[0.0, 0.0, 0.1, 0.9]),
            order: pick(
                rng,
                &[Order::Random, Order::Random, Order::ByKey, Order::ByValue],
            ),
            layout: Layout {
                partitions: pick(rng, &[1, 2, 7, 16]),
                batch_rows: pick(rng, &[1, 13, 1000, 8192, 3_000_000]).max(rows / 2000),
            },
            centroids: pick(rng, &[10, 37, 500, 500, 10_000]),
            weighted: rng.random_bool(0.25),
            filtered: rng.random_bool(0.25),
            through_digest: rng.random(),
            beside_count: rng.random(),
            settings: pick(
                rng,
                &[
                    "cuda.memory_limit = 'auto'",
                    "cuda.memory_limit = '64M'",
                    "cuda.rewrite = false",
                ],
            ),
            host_limit: pick(rng, &[None, Some(4 << 30)]),
        }
    }

    fn rows(&self) -> Vec<Row> {
        let mut rng = SmallRng::seed_from_u64(!self.seed);
        let (low, high) = self.kind.1.clone().into_inner();
        let mut row = || {
            let value = low + (rng.random::<f64>().powi(self.skew) * (high - low) as f64) as i64;
            let key = (rng.random::<f64>().powi(2) * self.groups as f64) as i64 - 1;
            Row {
                key: (!rng.random_bool(self.null_share / 9.0)).then_some(key),
                value: (!rng.random_bool(self.null_share)).then_some(value),
                weight: rng.random_bool(0.9).then(|| rng.random_range(0..4)),
                kept: rng.random_range(0..3),
            }
        };
        let mut rows: Vec<Row> = (0..self.rows).map(|_| row()).collect();
        match self.order {
            Order::Random => {}
            Order::ByKey => rows.sort_by_key(|row| row.key),
            Order::ByValue => rows.sort_unstable_by_key(|row| row.value),
        }
        rows
    }

    fn table(&self, rows: &[Row]) -> Result<RecordBatch> {
        let column = |field: fn(&Row) -> Option<i64>, data_type| -> Result<ArrayRef> {
            Ok(cast(
                &rows.iter().map(field).collect::<Int64Array>(),
                data_type,
            )?)
        };
        Ok(RecordBatch::try_from_iter([
            ("g", column(|row| row.key, &self.key_type)?),
            ("x", column(|row| row.value, &self.kind.0)?),
            ("w", column(|row| row.weight, &DataType::Int64)?),
            ("kept", column(|row| Some(row.kept), &DataType::Int64)?),
        ])?)
    }

    /// Each group's values, with weights spelled out as repeats.
    fn expected(&self, rows: &[Row]) -> BTreeMap<Option<i64>, Vec<f64>> {
        let mut groups = BTreeMap::<_, Vec<f64>>::new();
        for row in rows {
            let values = groups
                .entry(row.key.filter(|_| self.groups > 0))
                .or_default();
            let repeats = if self.weighted {
                row.weight.unwrap_or(0)
            } else {
                1
            };
            if let Some(value) = row.value.filter(|_| !self.filtered || row.kept > 0) {
                values.extend(repeat_n(value as f64, repeats as usize));
            }
        }
        groups
    }

    fn sql(&self) -> String {
        let (form, x) = if self.weighted {
            ("_weighted", "x, w")
        } else {
            ("", "x")
        };
        let filter = if self.filtered {
            "FILTER (WHERE kept > 0)"
        } else {
            ""
        };
        let centroids = self.centroids;
        let call = match self.through_digest {
            true => format!(
                "tdigest_percentile(tdigest{form}({x}, {centroids}) {filter}, {FRACTIONS:?})"
            ),
            false => format!("approx_percentile{form}({x}, {FRACTIONS:?}, {centroids}) {filter}"),
        };
        let beside = if self.beside_count { ", count(*)" } else { "" };
        match self.groups {
            0 => format!("SELECT NULL::BIGINT, {call}{beside} FROM t"),
            _ => format!("SELECT g::BIGINT, {call}{beside} FROM t GROUP BY g"),
        }
    }

    async fn run(&self, device: Device) -> Result {
        let rows = self.rows();
        let mut runtime = RuntimeEnvBuilder::new();
        if let Some(limit) = self.host_limit {
            runtime = runtime.with_memory_pool(Arc::new(FairSpillPool::new(limit)));
        }
        let context = self
            .layout
            .session_with(device, &self.table(&rows)?, runtime)?;
        query(&context, &format!("SET {}", self.settings)).await?;
        let answer = query(&context, &self.sql()).await?;

        let mut expected = self.expected(&rows);
        assert_eq!(answer.num_rows(), expected.len(), "{self:?}");
        for (row, key) in answer
            .column(0)
            .as_primitive::<Int64Type>()
            .iter()
            .enumerate()
        {
            let values = expected
                .remove(&key)
                .ok_or("an unknown or repeated group")?;
            assert_eq!(answer.column(1).is_null(row), values.is_empty(), "{self:?}");
            if !values.is_empty() {
                let estimates = list(answer.column(1), row)?;
                Exact::new(values).check(&FRACTIONS, &estimates, self.centroids, self.kind.2)?;
            }
        }
        if self.beside_count {
            let counts = answer.column(2).as_primitive::<Int64Type>().values();
            assert_eq!(counts.iter().sum::<i64>(), self.rows as i64, "{self:?}");
        }
        assert_eq!(context.runtime_env().memory_pool.reserved(), 0, "{self:?}");
        Ok(())
    }
}
