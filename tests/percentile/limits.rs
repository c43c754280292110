//! Percentiles under a host memory limit, cancelled, and rolled up from many stored digests.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::{ArrayRef, Float64Array, Int32Array, RecordBatch};
use datafusion::execution::memory_pool::{FairSpillPool, GreedyMemoryPool, MemoryPool};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::{ExecutionPlan, collect};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_distr::LogNormal;
use tokio::time::{sleep, timeout};

use super::oracle::Exact;
use super::{Layout, list, numbers};
use crate::suite::{Device, Result, Suite, query};

pub fn add(suite: &mut Suite) {
    suite.on_each_device("percentile::million_groups_spill", million_groups_spill);
    suite.on_each_device(
        "percentile::few_groups_fit_a_small_pool",
        few_groups_fit_a_small_pool,
    );
    suite.on_each_device(
        "percentile::cancelling_frees_memory",
        cancelling_frees_memory,
    );
    suite.on_each_device("percentile::roll_up", roll_up);
}

fn table(keys: Vec<i32>, values: Vec<f64>) -> Result<RecordBatch> {
    let columns: [(_, ArrayRef); 2] = [
        ("g", Arc::new(Int32Array::from(keys))),
        ("x", Arc::new(Float64Array::from(values))),
    ];
    Ok(RecordBatch::try_from_iter(columns)?)
}

fn spills(plan: &dyn ExecutionPlan) -> usize {
    let own = plan.metrics().and_then(|metrics| metrics.spill_count());
    let below = plan
        .children()
        .into_iter()
        .map(|child| spills(child.as_ref()));
    own.unwrap_or(0) + below.sum::<usize>()
}

/// Group g holds g + 1,000,000 i, for i below 8. The values alone are larger than the limit.
async fn million_groups_spill(device: Device) -> Result {
    const GROUPS: i32 = 1_000_000;
    const LIMIT: usize = 60 << 20;
    let mut rows: Vec<i32> = (0..8 * GROUPS).collect();
    rows.shuffle(&mut SmallRng::seed_from_u64(1));
    let keys = rows.iter().map(|row| row % GROUPS).collect();
    let table = table(keys, rows.into_iter().map(f64::from).collect())?;

    let pools: [(usize, Arc<dyn MemoryPool>); 2] = [
        (1, Arc::new(GreedyMemoryPool::new(LIMIT))),
        (2, Arc::new(FairSpillPool::new(LIMIT))),
    ];
    for (partitions, pool) in pools {
        let runtime = RuntimeEnvBuilder::new().with_memory_pool(pool);
        let mut layout = Layout::over(partitions);
        layout.batch_rows = 4096;
        let context = layout.session_with(device, &table, runtime)?;
        let frame = context
            .sql("SELECT g, approx_percentile(x, 0.5) FROM t GROUP BY g")
            .await?;
        let plan = frame.create_physical_plan().await?;
        let mut groups = Vec::new();
        for batch in collect(Arc::clone(&plan), context.task_ctx()).await? {
            for (key, median) in numbers(batch.column(0))?
                .into_iter()
                .zip(numbers(batch.column(1))?)
            {
                assert_eq!(median, key + 3_500_000.0);
                groups.push(key as i32);
            }
        }
        groups.sort_unstable();
        assert!(groups.into_iter().eq(0..GROUPS));
        assert!(
            spills(plan.as_ref()) > 0,
            "nothing spilled at {partitions} partitions"
        );
    }
    Ok(())
}

/// Memory does not grow with the rows: 320 MB of values pass through a pool of 128 MB.
async fn few_groups_fit_a_small_pool(device: Device) -> Result {
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(128 << 20, 1.0);
    let context = Layout::over(2).session_with(device, &table(vec![], vec![])?, runtime)?;
    for grouping in ["", "GROUP BY value % 4"] {
        let sql = format!("SELECT approx_percentile(value, 0.5) FROM range(40000000) {grouping}");
        for median in numbers(query(&context, &sql).await?.column(0))? {
            assert!((median / 40e6 - 0.5).abs() < 0.0048, "{median}");
        }
    }
    Ok(())
}

/// Dropping a query that would run for days gives back its host and device memory.
async fn cancelling_frees_memory(device: Device) -> Result {
    let context = device.context();
    let held = async || -> Result<f64> {
        let sql = "SELECT value FROM cuda_status() WHERE name = 'session_memory_used'";
        let on_device = numbers(query(&context, sql).await?.column(0))?[0];
        Ok(on_device + context.runtime_env().memory_pool.reserved() as f64)
    };
    for grouping in ["", "GROUP BY value % 1000", "GROUP BY ROLLUP (value % 10)"] {
        let sql =
            format!("SELECT approx_percentile(value, 0.5) FROM range(1000000000000000) {grouping}");
        assert!(
            timeout(Duration::from_secs(1), query(&context, &sql))
                .await
                .is_err()
        );
        let freed = async {
            while held().await? > 0.0 {
                sleep(Duration::from_millis(10)).await;
            }
            Result::Ok(())
        };
        timeout(Duration::from_secs(30), freed).await??;
        query(
            &context,
            "SELECT approx_percentile(value, 0.5) FROM range(10)",
        )
        .await?;
    }
    Ok(())
}

/// 10,000 digests of unlike distributions are stored, then merged at once and in three steps.
async fn roll_up(device: Device) -> Result {
    let mut rng = SmallRng::seed_from_u64(2);
    let (mut keys, mut values) = (Vec::new(), Vec::new());
    for key in 0..10_000 {
        let shape = LogNormal::new(rng.random_range(0.0..6.0), rng.random_range(0.01..2.0))?;
        let rows = rng.random_range(1..1500);
        keys.resize(keys.len() + rows, key);
        values.extend((&mut rng).sample_iter(shape).take(rows));
    }
    let context = Layout::over(4).session(device, &table(keys, values.clone())?)?;
    let rows = values.len() as f64;
    let exact = Exact::new(values);

    let folder = tempfile::tempdir()?;
    let path = format!("{}/digests.parquet", folder.path().display());
    let digests = context
        .sql("SELECT g, tdigest(x) AS d FROM t GROUP BY g")
        .await?;
    digests
        .write_parquet(&path, Default::default(), None)
        .await?;
    context
        .register_parquet("stored", &path, Default::default())
        .await?;

    let step = |from: &str| {
        format!("(SELECT min(g) / 20 AS g, tdigest_merge(d) AS d FROM {from} GROUP BY g / 20)")
    };
    for source in ["stored".to_owned(), step(&step("stored"))] {
        let sql = format!(
            "SELECT tdigest_count(d), tdigest_percentile(d, [0.5, 0.99, 0, 1]) \
             FROM (SELECT tdigest_merge(d) AS d FROM {source})"
        );
        let answer = query(&context, &sql).await?;
        assert_eq!(numbers(answer.column(0))?, [rows]);
        let estimates = list(answer.column(1), 0)?;
        let errors = [
            exact.rank_error(0.5, estimates[0]),
            exact.rank_error(0.99, estimates[1]),
        ];
        assert!(
            errors[0] < 0.005 && errors[1] < 0.001,
            "rank errors {errors:?}"
        );
        assert_eq!(estimates[2..], [exact.quantile(0.0), exact.quantile(1.0)]);
    }
    Ok(())
}
