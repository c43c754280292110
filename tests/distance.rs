//! What SQL alone cannot show of distances: odd Arrow layouts, the DataFrame API, and other engines' set-ups.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;
use datafusion::arrow::array::{
    ArrayRef, AsArray, FixedSizeListArray, Float32Array, Int64Array, LargeListArray, ListArray,
    ListViewArray, RecordBatch,
};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::datatypes::{DataType, Field, Float32Type, Float64Type};
use datafusion::catalog::Session;
use datafusion::common::ScalarValue;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::functions_nested::distance::array_distance_udf;
use datafusion::functions_nested::expr_fn::make_array;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::{SessionConfig, SessionContext, col, lit};
use datafusion_cuda::SessionStateBuilderExt;
use rand::prelude::*;

use crate::suite::{Device, Result, Suite, query};

pub fn add(suite: &mut Suite) {
    suite.on_each_device("distance::layouts", layouts);
    suite.on_each_device("distance::agrees_with_stock", agrees_with_stock);
    suite.on_each_device("distance::dataframes_and_parameters", dataframes);
    suite.on_each_device("distance::memory_pool", memory_pool);
    suite.test("distance::random_text", random_text);
    suite.test("distance::bands_stay_apart", bands_stay_apart);
    suite.test("distance::another_query_planner", another_planner);
    suite.test("distance::a_file_on_a_single_thread", single_thread);
}

fn register(context: &SessionContext, name: &str, vectors: ArrayRef) -> Result {
    let ids = Arc::new(Int64Array::from_iter_values(0..vectors.len() as i64));
    context.deregister_table(name)?;
    context.register_batch(
        name,
        RecordBatch::try_from_iter([("id", ids as ArrayRef), ("v", vectors)])?,
    )?;
    Ok(())
}

fn doubles(column: &ArrayRef) -> Vec<Option<f64>> {
    column.as_primitive::<Float64Type>().iter().collect()
}

/// Every array holds (3, 4), a NULL row over values that would be valid, a row that holds NULL, and
/// (4, 12), between rows that a slice cuts off.
async fn layouts(device: Device) -> Result {
    let items =
        [9, 7, 7, 3, 4, 1, 1, 2, -1, 4, 12, 8, 8].map(|value| (value >= 0).then_some(value as f32));
    let items: ArrayRef = Arc::new(Float32Array::from_iter(items).slice(1, 12));
    let item = Arc::new(Field::new("element", DataType::Float32, true));
    let nulls = Some(vec![true, true, false, true, true, true].into());
    let (starts, sizes) = (
        vec![10, 2, 0, 6, 8, 1].into(),
        vec![2, 2, 3, 2, 2, 5].into(),
    );
    let arrays: [ArrayRef; 4] = [
        Arc::new(ListArray::new(
            item.clone(),
            OffsetBuffer::from_lengths([2; 6]),
            items.clone(),
            nulls.clone(),
        )),
        Arc::new(LargeListArray::new(
            item.clone(),
            OffsetBuffer::from_lengths([2; 6]),
            items.clone(),
            nulls.clone(),
        )),
        Arc::new(FixedSizeListArray::new(
            item.clone(),
            2,
            items.clone(),
            nulls.clone(),
        )),
        Arc::new(ListViewArray::new(item, starts, sizes, items, nulls)),
    ];
    let context = device.context();
    for array in arrays {
        for (start, expected) in [
            (1, &[Some(7.0), None, None, Some(16.0)][..]),
            (4, &[Some(16.0)]),
        ] {
            register(&context, "t", array.slice(start, expected.len()))?;
            let found = query(&context, "SELECT l1_distance(v, [0, 0]), l1_distance(to_vector(v), [0, 0]) FROM t ORDER BY id").await?;
            assert_eq!(doubles(found.column(0)), expected, "{}", array.data_type());
            assert_eq!(doubles(found.column(1)), expected, "{}", array.data_type());
            let sql = "SELECT unnest(distances)::DOUBLE FROM pairwise_distances((SELECT [0, 0] AS v), v, t, v, id, 'l1')";
            assert_eq!(
                doubles(query(&context, sql).await?.column(0)),
                expected,
                "{}",
                array.data_type()
            );
        }
    }
    Ok(())
}

fn random_vectors(rows: usize, dim: usize) -> ArrayRef {
    let mut rng = StdRng::seed_from_u64(dim as u64);
    let row = |_| {
        Some(
            (0..dim)
                .map(|_| Some(rng.random_range(-1.0..3.0)))
                .collect::<Vec<_>>(),
        )
    };
    Arc::new(
        FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(
            (0..rows).map(row),
            dim as i32,
        ),
    )
}

async fn agrees_with_stock(device: Device) -> Result {
    let sql = "SELECT array_distance(a.v, b.v), cosine_distance(a.v, b.v), inner_product(a.v, b.v) FROM t a, t b ORDER BY a.id, b.id";
    for dim in [1, 3, 100, 4097] {
        let context = device.context();
        register(&context, "t", random_vectors(12, dim))?;
        let ours = query(&context, sql).await?;
        query(&context, "SET cuda.rewrite = false").await?;
        let stock = query(&context, sql).await?;
        assert_eq!(ours.schema(), stock.schema());
        for (ours, stock) in ours.columns().iter().zip(stock.columns()) {
            for (ours, stock) in doubles(ours).into_iter().zip(doubles(stock)) {
                let (ours, stock) = (ours.unwrap(), stock.unwrap());
                assert!(
                    (ours - stock).abs() <= 1e-12 * stock.abs().max(1.0),
                    "{ours}, not {stock}"
                );
            }
        }
    }
    Ok(())
}

async fn dataframes(device: Device) -> Result {
    let context = device.context();
    let rows = [[3.0, 4.0], [f32::INFINITY, 0.0]].map(|row| Some(row.map(Some)));
    register(
        &context,
        "t",
        Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>(rows)),
    )?;

    // DataFusion's own function would give infinity.
    let distance = array_distance_udf().call(vec![col("v"), make_array(vec![lit(0), lit(0)])]);
    let found = context
        .table("t")
        .await?
        .select([distance])?
        .collect()
        .await?;
    assert_eq!(doubles(found[0].column(0)), [Some(5.0), None]);

    let origin = ScalarValue::List(ScalarValue::new_list_nullable(
        &[0f32.into(), 0f32.into()],
        &DataType::Float32,
    ));
    let sql = "SELECT l1_distance(v, $q), distances[1]::DOUBLE FROM pairwise_distances(t, v, (SELECT 1 AS id, to_vector($q) AS v), v, id, metric => $metric)";
    let values = vec![("q", origin), ("metric", "chebyshev".into())];
    let found = context
        .sql(sql)
        .await?
        .with_param_values(values)?
        .collect()
        .await?;
    assert_eq!(doubles(found[0].column(0)), [Some(7.0), None]);
    assert_eq!(doubles(found[0].column(1)), [Some(4.0), None]);
    Ok(())
}

/// Bands shrink to fit the pool, and a base that cannot fit is refused.
async fn memory_pool(device: Device) -> Result {
    let sql = "SELECT sum(distances[id + 1] + cardinality(distances))::DOUBLE FROM pairwise_distances(t, v, t, v, id)";
    let run = async |bytes| {
        let runtime = RuntimeEnvBuilder::new().with_memory_limit(bytes, 1.0);
        let context = device.context_with(SessionConfig::new().with_target_partitions(1), runtime);
        register(&context, "t", random_vectors(1000, 8))?;
        query(&context, sql).await
    };
    assert_eq!(doubles(run(500_000).await?.column(0)), [Some(1e6)]);
    let refusal = run(20_000).await.unwrap_err();
    assert!(
        refusal.message().unwrap().contains("PairwiseDistancesExec"),
        "{refusal:?}"
    );
    Ok(())
}

/// A repartition above the matrix would join its bands into batches of many gigabytes.
async fn bands_stay_apart() -> Result {
    let config = SessionConfig::new().with_target_partitions(4);
    let context = Device::CPU.context_with(config, RuntimeEnvBuilder::new());
    register(&context, "t", random_vectors(10, 2))?;
    let sql = "EXPLAIN SELECT sum(distances[1]) FROM pairwise_distances(t, v, t, v, id)";
    let plans = query(&context, sql).await?;
    let plan = plans.column(1).as_string::<i32>().value(1);
    assert!(
        plan.contains("PairwiseDistancesExec") && !plan.contains("Repartition"),
        "{plan}"
    );
    Ok(())
}

#[derive(Debug, Default)]
struct CountingPlanner(AtomicUsize);

#[async_trait]
impl QueryPlanner for CountingPlanner {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        self.0.fetch_add(1, Relaxed);
        DefaultPhysicalPlanner::default()
            .create_physical_plan(plan, session)
            .await
    }
}

async fn another_planner() -> Result {
    let planner = Arc::new(CountingPlanner::default());
    let builder = SessionStateBuilder::new()
        .with_default_features()
        .with_query_planner(planner.clone());
    let context: SessionContext = builder.with_cuda().build().into();
    let call = "pairwise_distances(
        (SELECT value, [value] AS v FROM range(4) WHERE value > (SELECT min(value) FROM range(9))), v,
        (SELECT 1 AS id, distances AS v FROM pairwise_distances((SELECT [0] AS v), v, (SELECT 1 AS id, [10] AS v), v, id)), v, id)";
    let sql = format!(
        "SELECT distances[1]::DOUBLE FROM {call} AS d WHERE d.value < (SELECT count(*) FROM {call}) ORDER BY value"
    );
    assert_eq!(
        doubles(query(&context, &sql).await?.column(0)),
        [Some(9.0), Some(8.0)]
    );
    assert!(
        planner.0.load(Relaxed) > 1,
        "the engine's planner plans the inputs too"
    );

    let explained = query(&context, &format!("EXPLAIN ANALYZE {sql}")).await?;
    assert!(
        explained
            .column(1)
            .as_string::<i32>()
            .value(0)
            .contains("PairwiseDistancesExec")
    );
    Ok(())
}

/// Looking a file up must wait, while the only thread of the runtime is planning.
async fn single_thread() -> Result {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("rows.parquet").display().to_string();
    let work = async move {
        let context = datafusion_cuda::session_context().enable_url_table();
        query(
            &context,
            &format!("COPY (SELECT value, [value] AS v FROM range(3)) TO '{path}'"),
        )
        .await?;
        query(&context, &format!("SELECT array_max(distances)::DOUBLE FROM pairwise_distances('{path}', v, '{path}', v, value) ORDER BY value")).await
    };
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let found = std::thread::spawn(move || runtime.block_on(work))
        .join()
        .unwrap()?;
    assert_eq!(doubles(found.column(0)), [Some(2.0), Some(1.0), Some(2.0)]);
    Ok(())
}

/// Text that JSON reads as numbers gives those numbers. Any other gives a vector, or a short error.
async fn random_text() -> Result {
    let parts = [
        "1", "-2.5", "3e-7", "0", ",", ",", ", ", "[", "]", ".", "é", "\0", "nan", "\n",
    ];
    let (context, mut rng) = (Device::CPU.context(), StdRng::seed_from_u64(1));
    let frame = context.sql("SELECT to_vector(CAST($1 AS TEXT))").await?;
    let (mut read, mut refused) = (0, 0);
    for _ in 0..500 {
        let len = [0, 1, 1, 3, 3, 5, 900][rng.random_range(0..7)];
        let inside: String = (0..len).map(|_| *parts.choose(&mut rng).unwrap()).collect();
        let text = format!("[{inside}]");
        let bound = frame
            .clone()
            .with_param_values(vec![ScalarValue::from(&*text)])?;
        match (
            bound.collect().await,
            serde_json::from_str::<Vec<f32>>(&text),
        ) {
            (batches, Ok(expected)) => {
                let vector = batches?[0].column(0).as_list::<i32>().value(0);
                assert_eq!(vector.as_primitive::<Float32Type>().values(), &expected);
                read += 1;
            }
            (Err(error), _) => {
                let message = error.strip_backtrace();
                assert!(
                    message.contains("to_vector: '") && message.len() < 400,
                    "{message}"
                );
                refused += 1;
            }
            _ => {}
        }
    }
    assert!(read > 50 && refused > 50);
    Ok(())
}
