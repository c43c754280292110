//! The extension inside other programs: expressions, DataFrames, an engine, and its own SQL tests.

#[allow(dead_code, reason = "its main prints")]
#[path = "../examples/engine.rs"]
mod example;

use std::fs;
use std::sync::Arc;

use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::execution::memory_pool::{GreedyMemoryPool, MemoryPool};
use datafusion::logical_expr::{ExprFunctionExt, placeholder};
use datafusion::prelude::{DataFrame, SessionContext, col, lit, make_array};
use datafusion::scalar::ScalarValue;
use datafusion_cuda::expr_fn::{self, *};
use datafusion_cuda::{DataFrameExt, NeighborOptions, slt};

use crate::suite::{Device, ROOT, Result, Suite, query};

pub fn add(suite: &mut Suite) {
    suite.on_each_device("embedding::expressions", expressions);
    suite.on_each_device("embedding::dataframes", dataframes);
    suite.test("embedding::every_function_has_a_builder", builders);
    suite.test("embedding::options_are_checked", options_are_checked);
    suite.test("embedding::engine", engine);
    suite.test("embedding::own_slt_files", own_slt_files);
}

/// The rows in order, as `a b; c d`.
async fn rows(frame: DataFrame) -> Result<String> {
    let order = frame.schema().columns().into_iter().map(col).collect();
    let table = pretty_format_batches(&frame.sort_by(order)?.collect().await?)?.to_string();
    let words = |line: &str| {
        line.replace('|', " ")
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    };
    let lines = table.lines().filter(|line| line.starts_with('|')).skip(1);
    Ok(lines.map(words).collect::<Vec<_>>().join("; "))
}

/// Points on a line, in two zones.
async fn points(context: &SessionContext) -> Result<DataFrame> {
    let sql = "SELECT id, zone, x, [x, 0] AS v FROM (VALUES (0, 'a', 0.0), (1, 'b', 1.0), (2, 'a', 3.0), (3, 'b', 7.0)) t(id, zone, x)";
    Ok(context.sql(sql).await?)
}

async fn expressions(device: Device) -> Result {
    let points = points(&device.context()).await?;
    let aggregates = vec![
        approx_percentile(col("x"), make_array(vec![lit(0.0), lit(0.5)]), None),
        approx_percentile(col("x"), lit(0.0), Some(lit(100)))
            .filter(col("id").gt(lit(1)))
            .build()?,
        approx_percentile_weighted(col("x"), col("id"), lit(0.5), None),
        tdigest(col("x"), None).alias("digest"),
    ];
    let summary = points.clone().aggregate(vec![], aggregates)?;
    let summary = summary.with_column("digest", tdigest_count(col("digest")))?;
    assert_eq!(rows(summary).await?, "[0.0, 2.0] 3.0 5.0 4");

    let distances = [
        l2_distance(col("v"), vector([3.0, 4.0])),
        minkowski_distance(col("v"), to_vector(lit("[3, 4]")), lit(1)),
    ];
    let first = points.filter(col("id").eq(lit(0)))?;
    assert_eq!(rows(first.select(distances)?).await?, "5.0 7.0");
    Ok(())
}

async fn dataframes(device: Device) -> Result {
    let all = points(&device.context()).await?;
    let last = all.clone().filter(col("id").eq(lit(3)))?;
    let options = NeighborOptions::new;

    let named = options()
        .with("k", placeholder("$1"))
        .with("distance_column", lit("D"));
    let joined = last
        .clone()
        .knn_join(col("v"), all.clone(), col("v"), named)?;
    let joined = joined.with_param_values(vec![ScalarValue::from(2)])?;
    let joined = joined.select_columns(&["match_id", "D"])?;
    assert_eq!(rows(joined).await?, "2 4.0; 3 0.0");

    let some = all.clone().filter(col("zone").eq(lit("a")))?;
    let found = some.ann_search(col("v"), vector([7.0, 0.0]), options().with_k(1))?;
    assert_eq!(rows(found).await?, "2 a 3.0 [3.0, 0.0] 1 4.0");

    let by_zone = options().with_k(1).with_partition_by([col("zone")]);
    let graph = all.clone().knn_graph(col("v"), col("id"), by_zone)?;
    assert_eq!(
        rows(graph).await?,
        "0 2 1 3.0; 1 3 1 6.0; 2 0 1 3.0; 3 1 1 6.0"
    );

    let groups = all
        .clone()
        .near_duplicates(col("v"), col("id"), 2.0, options())?;
    assert_eq!(rows(groups).await?, "0 0 3; 1 0 3; 2 0 3; 3 3 1");

    let squared = options().with_metric("squared_l2");
    let matrix = last.pairwise_distances(col("v"), all, col("v"), col("id"), squared)?;
    let matrix = matrix.select_columns(&["distances"])?;
    assert_eq!(rows(matrix).await?, "[49.0, 36.0, 16.0, 0.0]");
    Ok(())
}

/// The builders of DataFusion's own names are DataFusion's.
async fn builders() -> Result {
    let source = fs::read_to_string(format!("{ROOT}/src/expr_fn.rs"))?;
    let (scalars, aggregates) = (expr_fn::scalar_functions(), expr_fn::aggregate_functions());
    let scalars = scalars.iter().map(|function| function.name());
    let mut names: Vec<_> = scalars
        .chain(aggregates.iter().map(|function| function.name()))
        .collect();
    names.retain(|name| !["array_distance", "inner_product"].contains(name));
    names.sort_unstable();
    let calls = source.lines().skip_while(|line| *line != "builders! {");
    let mut built: Vec<_> = calls
        .filter_map(|line| Some(line.trim().split_once('(')?.0))
        .collect();
    built.sort_unstable();
    assert_eq!(built, names);
    Ok(())
}

async fn options_are_checked() -> Result {
    let points = points(&Device::CPU.context()).await?;
    let refusal = |vec, options| {
        let graph = points.clone().knn_graph(col(vec), col("id"), options);
        graph.unwrap_err().to_string()
    };
    let options = NeighborOptions::new;
    assert!(refusal("v", options().with("kk", lit(1))).contains("knn_graph has no option 'kk'"));
    assert!(refusal("v", options().with_metric("near")).contains("'near'"));
    assert!(refusal("w", options()).contains("No field named w"));
    Ok(())
}

async fn engine() -> Result {
    let pool: Arc<dyn MemoryPool> = Arc::new(GreedyMemoryPool::new(256 << 20));
    let context = example::engine(Arc::clone(&pool))?;
    let medians = example::local_medians(&context).await?;
    assert_eq!(rows(medians).await?, "0 2.0; 1 2.0; 2 2.0");
    assert_eq!(pool.reserved(), 0);

    let crossed = "SELECT * FROM knn_graph((SELECT a.* FROM sensors_2 a, sensors_3), place, id)";
    let refusal = query(&context, crossed).await.unwrap_err();
    assert!(refusal.message().unwrap().contains("runs no cross joins"));

    let cramped = example::engine(Arc::new(GreedyMemoryPool::new(100 << 10)))?;
    let refusal = example::local_medians(&cramped)
        .await?
        .collect()
        .await
        .unwrap_err();
    assert!(
        refusal.to_string().contains("Resources exhausted"),
        "{refusal}"
    );
    Ok(())
}

async fn own_slt_files() -> Result {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("sensors.slt");
    let open = || async { example::engine(Arc::new(GreedyMemoryPool::new(256 << 20))) };
    let record = "query R\nSELECT approx_percentile(reading, 0.5) FROM sensors_11\n----\n";
    fs::write(&path, format!("{record}5.0\n"))?;
    slt::run_file(&path, open).await?;
    fs::write(&path, format!("{record}6.0\n"))?;
    let failure = slt::run_file(&path, open).await.unwrap_err().to_string();
    assert!(
        failure.contains("sensors.slt:1") && failure.contains("5.0"),
        "{failure}"
    );
    Ok(())
}
