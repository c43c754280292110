//! Plans survive `datafusion-proto`, with their settings.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{ExecutionPlan, collect, displayable};
use datafusion::prelude::SessionContext;
use datafusion_cuda::{LogicalCodec, PhysicalCodec};
use datafusion_proto::bytes::{
    logical_plan_from_bytes_with_extension_codec, logical_plan_to_bytes_with_extension_codec,
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use tempfile::TempDir;

use crate::suite::{Device, Result, Suite, query};

/// Between them, these use every kind of function and plan node.
const QUERIES: &[&str] = &[
    "SELECT g, approx_percentile(x, [0.1, 0.9]), approx_percentile_weighted(x, id, 0.5), count(*) FROM t GROUP BY g",
    "SELECT approx_percentile_cont(0.1) WITHIN GROUP (ORDER BY x DESC), approx_median(x) FROM t",
    "SELECT tdigest_percentile(tdigest_merge(d), 0.3) FROM (SELECT tdigest(x) AS d FROM t GROUP BY g)",
    "SELECT id, approx_percentile(x, 0.5) OVER (ORDER BY id ROWS 3 PRECEDING) FROM t",
    "SELECT id, round(minkowski_distance(v, to_vector('[1, 2]'), 3), 11), round(cosine_distance(v, [0, 1]), 11) FROM t ORDER BY array_distance(v, [3, 3]), id LIMIT 5",
    "SELECT id, distances FROM pairwise_distances(t, v, t, v, id, metric => 'minkowski', p => 'inf')",
    "SELECT query_id, match_id, rank, distance FROM knn_join(t, v, t, v, radius => 2, id => id, partition_by => [g], keep_unmatched => true)",
    "SELECT a.id, n.id AS other FROM t a, LATERAL (SELECT id FROM t b WHERE b.id % 2 <> a.id % 2 ORDER BY l1_distance(a.v, b.v), id DESC LIMIT 2) n",
    "SELECT * FROM knn_graph(t, v, id, k => 3, include_self => true, algorithm => 'ivf')",
    "SELECT * FROM near_duplicates(t, v, id, radius => 1)",
    "SELECT id, gbdt_predict((SELECT gbdt_train(x, {id: id}, {num_iterations: 3}) FROM t), {id: id}) FROM t",
    "SELECT tree, node, value FROM gbdt_trees((SELECT gbdt_train_weighted(x, g, [id], {num_iterations: 2}) FROM t))",
    "SELECT id, rank FROM ann_search((SELECT * FROM ix WHERE g = 1), v, [1, 2], k => 4, id => id)",
    "SELECT sum(x) FROM ix",
    "SELECT name FROM cuda_status()",
];

pub fn add(suite: &mut Suite) {
    suite.on_each_device("codec::execution_plans", execution_plans);
    suite.test("codec::logical_plans", logical_plans);
    suite.test("codec::parameters", parameters);
    suite.test("codec::settings", settings);
    suite.test("codec::stock_functions", stock_functions);
    suite.test("codec::damaged_bytes", damaged_bytes);
}

/// A session with a table and an index in files, which DataFusion can put in a logical plan.
async fn writer(device: Device) -> Result<(SessionContext, TempDir)> {
    let (context, folder) = (device.context(), tempfile::tempdir()?);
    let path = folder.path().join("t.parquet").display().to_string();
    let rows = "SELECT value AS id, value % 3 AS g, (value * value % 37)::DOUBLE AS x, \
        to_vector([value % 7, value % 11]) AS v FROM range(60)";
    query(&context, &format!("COPY ({rows}) TO '{path}'")).await?;
    context
        .register_parquet("t", path, Default::default())
        .await?;
    let index = format!(
        "LOCATION '{}/ix' OPTIONS ('from' 't', 'segment_rows' '25')",
        folder.path().display()
    );
    query(
        &context,
        &format!("CREATE EXTERNAL TABLE ix STORED AS VECTOR_INDEX {index}"),
    )
    .await?;
    Ok((context, folder))
}

fn lines(batches: &[RecordBatch]) -> Result<Vec<String>> {
    let text = pretty_format_batches(batches)?.to_string();
    let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
    lines.sort();
    Ok(lines)
}

async fn encoded(context: &SessionContext, sql: &str) -> Result<Vec<u8>> {
    let plan = context.sql(sql).await?.create_physical_plan().await?;
    Ok(physical_plan_to_bytes_with_extension_codec(plan, &PhysicalCodec::default())?.into())
}

fn decoded(
    context: &SessionContext,
    bytes: &[u8],
) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
    physical_plan_from_bytes_with_extension_codec(
        bytes,
        &context.task_ctx(),
        &PhysicalCodec::default(),
    )
}

fn sent(plan: &LogicalPlan, reader: &SessionContext) -> Result<LogicalPlan> {
    let codec = LogicalCodec::default();
    let bytes = logical_plan_to_bytes_with_extension_codec(plan, &codec)?;
    Ok(logical_plan_from_bytes_with_extension_codec(
        &bytes,
        &reader.task_ctx(),
        &codec,
    )?)
}

/// The reader lacks the extension, so all that it runs came in the plan.
async fn execution_plans(device: Device) -> Result {
    let ((context, _folder), reader) = (writer(device).await?, SessionContext::new());
    for sql in QUERIES {
        let plan = decoded(&reader, &encoded(&context, sql).await?)?;
        let found = lines(&collect(plan, reader.task_ctx()).await?)?;
        assert_eq!(found, lines(&[query(&context, sql).await?])?, "{sql}");
    }
    Ok(())
}

async fn logical_plans() -> Result {
    let ((context, _folder), reader) = (writer(Device::CPU).await?, Device::CPU.context());
    for sql in QUERIES {
        let (frame, expected) = (
            context.sql(sql).await?,
            lines(&[query(&context, sql).await?])?,
        );
        let mut plans = vec![frame.clone().into_optimized_plan()?];
        // DataFusion cannot write an outer column, which only the optimizer removes.
        plans.extend((!sql.contains("LATERAL")).then(|| frame.into_unoptimized_plan()));
        for plan in plans {
            let frame = reader.execute_logical_plan(sent(&plan, &reader)?).await?;
            assert_eq!(lines(&frame.collect().await?)?, expected, "{sql}");
        }
    }
    Ok(())
}

async fn parameters() -> Result {
    let (context, _folder) = writer(Device::CPU).await?;
    let frame = context
        .sql("SELECT src FROM knn_graph(t, v, id, k => $1)")
        .await?;
    let plan =
        sent(frame.logical_plan(), &context)?.with_param_values(vec![ScalarValue::from(4i64)])?;
    assert_eq!(
        context.execute_logical_plan(plan).await?.count().await?,
        4 * 60
    );
    Ok(())
}

/// The writer's settings hold, unless they are `auto`.
async fn settings() -> Result {
    let ((context, _folder), reader) = (writer(Device::CPU).await?, Device::GPU.context());
    let sql = "SELECT gbdt_train(x, [id]) FROM t";
    for (written, read) in [("cpu", "device=cpu"), ("auto", "device=gpu")] {
        query(&context, &format!("SET cuda.device = '{written}'")).await?;
        let plan = decoded(&reader, &encoded(&context, sql).await?)?;
        let text = displayable(&*plan).indent(false).to_string();
        assert!(text.contains(read), "{text}");
    }

    // Without a GPU this fails for want of one, and with one for want of memory.
    query(&context, "SET cuda.device = 'gpu'").await?;
    query(&context, "SET cuda.memory_limit = 1").await?;
    let reader = Device::CPU.context();
    let bytes = encoded(&context, "SELECT approx_percentile(x, 0.5) FROM t").await?;
    let outcome = collect(decoded(&reader, &bytes)?, reader.task_ctx()).await;
    let error = outcome
        .expect_err("the aggregate ran on the CPU")
        .to_string();
    assert!(error.contains("GPU") || error.contains("memory"), "{error}");
    Ok(())
}

/// A function of DataFusion's does not come back as ours of the same name.
async fn stock_functions() -> Result {
    let ((context, _folder), reader) = (writer(Device::CPU).await?, Device::CPU.context());
    query(&context, "SET cuda.rewrite = false").await?;
    let sql = "SELECT array_distance([x + 1e200, 0], [0, 0]) AS d FROM t WHERE id = 0";
    let plan = decoded(&reader, &encoded(&context, sql).await?)?;
    let rows = lines(&collect(plan, reader.task_ctx()).await?)?;
    assert!(rows.iter().any(|row| row.contains("inf")), "{rows:?}");
    Ok(())
}

async fn damaged_bytes() -> Result {
    let (context, _folder) = writer(Device::CPU).await?;
    let bytes = encoded(&context, "SELECT * FROM knn_graph(t, v, id)").await?;
    for (text, complaint) in [
        (env!("CARGO_PKG_VERSION"), "use one release on both sides"),
        ("GraphExec", "cannot decode a plan: there is no 9raphExec"),
        ("KnnGraph", "cannot decode a plan: unknown variant"),
    ] {
        let mut bytes = bytes.clone();
        let place = bytes
            .windows(text.len())
            .position(|part| part == text.as_bytes());
        bytes[place.ok_or(text)?] = b'9';
        let error = decoded(&context, &bytes).expect_err(text).to_string();
        assert!(error.contains(complaint), "{error}");
    }
    Ok(())
}
