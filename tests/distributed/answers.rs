//! Workers give the answers of one machine.

use datafusion::arrow::array::RecordBatch;

use super::{Cluster, Files, last_value, lines};
use crate::suite::{Device, Result, Suite, block_on, query};

pub fn add(suite: &mut Suite) {
    suite.for_each_device("workers::exact_answers", |device| {
        block_on(exact_answers(device))
    });
    suite.for_each_device("workers::rank_bound", |device| block_on(rank_bound(device)));
    suite.test(
        "workers::files_that_cannot_be_cut",
        files_that_cannot_be_cut,
    );
    suite.test("workers::placement", placement);
    suite.test("workers::settings", settings);
}

/// Small whole coordinates make many ties. Some vectors are invalid, and some keys NULL.
pub(super) const TABLES: &[(&str, &str)] = &[
    (
        "docs",
        "SELECT value * 7919 % 1500 AS id, nullif(value % 5, 4) AS g, (value * value % 101)::DOUBLE AS x, \
         CASE WHEN value % 97 <> 0 THEN to_vector([value % 7, value % 11, value % 3, value % 13, value % 2]) END AS v \
         FROM range(1500)",
    ),
    (
        "asked",
        "SELECT value AS id, value % 6 AS g, \
         CASE WHEN value <> 3 THEN to_vector([value % 5, value % 9, value % 4, value % 6, 0.5]) END AS v FROM range(40)",
    ),
];

/// Queries, each with the operator that must run on the workers. A semicolon says that order counts.
const SPREAD: &[(&str, &str)] = &[
    (
        "PercentileExec",
        "SELECT g, approx_percentile(x, [0, 0.3, 1]), approx_median(x), count(*) FROM docs GROUP BY g",
    ),
    (
        "PercentileExec",
        "SELECT approx_percentile_cont(0.1) WITHIN GROUP (ORDER BY x DESC) FROM docs",
    ),
    (
        "PercentileExec",
        "SELECT id % 700, approx_percentile_weighted(x, id, 0.4) FILTER (WHERE x > 9) FROM docs GROUP BY 1",
    ),
    (
        "PercentileExec",
        "SELECT tdigest_percentile(tdigest(x - (SELECT max(id) FROM asked)), 0.5) FROM docs",
    ),
    (
        "l1_distance",
        "SELECT id FROM docs ORDER BY l1_distance(v, (SELECT v FROM asked WHERE id = 7)), id LIMIT 9 OFFSET 2;",
    ),
    (
        "KnnJoinExec",
        "SELECT * FROM knn_join(asked, v, docs, v, k => 7, id => id)",
    ),
    (
        "KnnJoinExec",
        "SELECT query_id, match_id, rank FROM knn_join(asked, v, docs, v, radius => 1.2, id => id, partition_by => g, keep_unmatched => true)",
    ),
    (
        "KnnJoinExec",
        "SELECT query_id, rank, distance FROM knn_join(asked, v, docs, v, k => 600, metric => 'dot') WHERE rank % 50 = 0",
    ),
    (
        "KnnJoinExec",
        "SELECT query_id, match_id, rank FROM knn_join(docs, v, asked, v, k => 2, id => id, keep_unmatched => true)",
    ),
    (
        "KnnJoinExec",
        "SELECT a.id, n.id AS other FROM asked a LEFT JOIN LATERAL (SELECT id FROM docs d WHERE d.g = a.g AND d.id % 3 <> a.id % 3 ORDER BY l2_distance(a.v, d.v) NULLS FIRST, id DESC LIMIT 6) n ON true",
    ),
    (
        "KnnJoinExec",
        "SELECT a.id, d.id AS other FROM asked a JOIN docs d ON l2_distance(a.v, d.v) < (SELECT min(x) + 1.2 FROM docs)",
    ),
    (
        "KnnGraphExec",
        "SELECT * FROM knn_graph(docs, v, id, k => 3, include_self => true)",
    ),
    (
        "KnnGraphExec",
        "SELECT * FROM knn_graph(docs, v[1:2], id, k => 2, partition_by => [g])",
    ),
    (
        "DataSourceExec",
        "SELECT id, {inner: arrow_cast(v, 'LargeList(Float32)')} AS large FROM docs",
    ),
    (
        "gbdt_predict",
        "SELECT id, gbdt_predict((SELECT gbdt_train(x, [id], {num_iterations: 3}) FROM docs), [id]) FROM docs",
    ),
    // The devices round cells differently, but each of these squares is a whole number of quarters.
    (
        "DataSourceExec",
        "SELECT id, round(4 * distances[5] * distances[5]) FROM pairwise_distances(docs, v, asked, v, id)",
    ),
    (
        "DataSourceExec",
        "SELECT id, sum(x) OVER (PARTITION BY g ORDER BY id ROWS 2 PRECEDING), rank() OVER (ORDER BY x) FROM docs",
    ),
    (
        "DataSourceExec",
        "SELECT count(*), sum(a.x) FROM docs a JOIN docs b ON a.id = b.id + (SELECT max(g) FROM asked)",
    ),
    (
        "DataSourceExec",
        "SELECT count(*) FROM docs a JOIN (SELECT g FROM docs LIMIT 10) b ON a.id % 2 <> coalesce(b.g, 0) % 2",
    ),
    (
        "DataSourceExec",
        "SELECT g, count(DISTINCT x) FROM (SELECT g, x FROM docs UNION ALL SELECT g, id FROM asked) GROUP BY g ORDER BY g;",
    ),
];

/// These have parts that cannot leave the session.
const MIXED: &[&str] = &[
    "SELECT * FROM near_duplicates(docs, v, id, radius => 1)",
    "WITH RECURSIVE r (n) AS (SELECT 1::BIGINT UNION ALL SELECT id + 1 FROM r JOIN docs ON id = n WHERE n < 6) SELECT * FROM r",
    "SELECT count(*) FROM information_schema.schemata, docs WHERE length(schema_name) > x",
    "SELECT id, sum(x) FILTER (WHERE id < 90) OVER (PARTITION BY g) FROM docs",
    "SELECT id, approx_percentile(x, 1) FILTER (WHERE x < 9) OVER (PARTITION BY g ORDER BY id ROWS 3 PRECEDING) FROM docs",
    "SELECT id, lag(x) OVER (PARTITION BY g ORDER BY id), lag(x) OVER (PARTITION BY g ORDER BY id DESC) FROM docs",
    "SELECT id, lag(nullif(id % 3, 0)) IGNORE NULLS OVER (PARTITION BY g ORDER BY id) FROM docs",
    "SELECT d.id FROM (VALUES (3), (5)) t (n) JOIN docs d ON d.id = n",
];

async fn exact_answers(device: Device) -> Result {
    let (cluster, files) = (Cluster::start(device)?, Files::write(TABLES).await?);
    let (alone, spread) = (
        files.session(Device::CPU).await?,
        cluster.session(device, &files).await?,
    );
    for context in [&alone, &spread] {
        query(context, "SET datafusion.catalog.information_schema = true").await?;
    }
    for partitions in [1, 3] {
        query(
            &spread,
            &format!("SET datafusion.execution.target_partitions = {partitions}"),
        )
        .await?;
        for (operator, sql) in SPREAD {
            let plan = last_value(&spread, &format!("EXPLAIN {sql}")).await?;
            let on_workers = plan.split_once("input_tasks=3").unwrap_or_default().1;
            assert!(on_workers.contains(operator), "{sql}\n{plan}");
        }
        for sql in SPREAD.iter().map(|case| &case.1).chain(MIXED) {
            assert_eq!(
                lines(&spread, sql).await?,
                lines(&alone, sql).await?,
                "{sql}"
            );
        }
    }
    cluster.assert_all_worked(device)
}

async fn files_that_cannot_be_cut() -> Result {
    let (cluster, files) = (Cluster::start(Device::CPU)?, Files::write(&[]).await?);
    let (alone, spread) = (
        files.session(Device::CPU).await?,
        cluster.session(Device::CPU, &files).await?,
    );
    let rows = "SELECT value % 2 AS k, repeat('a line' || chr(10), 9) AS text FROM range(4000)";
    query(&spread, "SET datafusion.execution.target_partitions = 2").await?;
    query(
        &spread,
        "SET datafusion.optimizer.preserve_file_partitions = 1",
    )
    .await?;
    let layouts = [
        ("CSV", "OPTIONS (newlines_in_values true)"),
        ("JSON", "OPTIONS (compression gzip)"),
        ("PARQUET", "PARTITIONED BY (k)"),
    ];
    for (number, (format, options)) in layouts.into_iter().enumerate() {
        let folder = format!("'{}/{number}/'", files.path().display());
        for _ in 0..3 {
            query(
                &alone,
                &format!("COPY ({rows}) TO {folder} STORED AS {format} {options}"),
            )
            .await?;
        }
        let create = format!(
            "CREATE OR REPLACE EXTERNAL TABLE t (k INT, text TEXT) STORED AS {format} LOCATION {folder} {options}"
        );
        query(&spread, &create).await?;
        let sql = "SELECT min(n) = 6000 AND min(least) = 63 FROM (SELECT count(*) AS n, min(length(text)) AS least FROM t GROUP BY k)";
        assert_eq!(last_value(&spread, sql).await?, "true", "{format}");
    }
    let array = files.path().join("array.json");
    std::fs::write(&array, format!("[{}]", ["{\"a\": 1}"; 4000].join(",\n")))?;
    let options = "OPTIONS (newline_delimited false)";
    query(
        &spread,
        &format!(
            "CREATE EXTERNAL TABLE j STORED AS JSON LOCATION '{}' {options}",
            array.display()
        ),
    )
    .await?;
    assert_eq!(last_value(&spread, "SELECT sum(a) FROM j").await?, "4000");
    Ok(())
}

/// The values are a permutation of 0 to n - 1 in each group, so a value is its own rank.
async fn rank_bound(device: Device) -> Result {
    let rows = "SELECT value % 2 AS g, (value / 2 * 7919 % 150000)::DOUBLE AS x, (value / 2)::DOUBLE AS sorted FROM range(300000)";
    let (cluster, files) = (Cluster::start(device)?, Files::write(&[("t", rows)]).await?);
    let context = cluster.session(device, &files).await?;
    for (column, groups) in [("x", "GROUP BY g"), ("sorted", "GROUP BY g"), ("x", "")] {
        let sql = format!(
            "SELECT max(abs(v / 150000 - p) / (1.5 * pi() * sqrt(p * (1 - p)) / 50 + 4.0 / 50 / 50 + 2.0 / 150000)) \
             FROM (SELECT unnest(found) AS v, unnest([0.001, 0.1, 0.5, 0.77, 0.999]) AS p \
                   FROM (SELECT approx_percentile({column}, [0.001, 0.1, 0.5, 0.77, 0.999], 50) AS found FROM t {groups}))"
        );
        let share_of_bound: f64 = last_value(&context, &sql).await?.parse()?;
        assert!(share_of_bound <= 1.0, "{sql}: {share_of_bound}");
    }
    // Each worker sends one state for each group, whatever its partitions.
    query(&context, "SET datafusion.execution.target_partitions = 4").await?;
    let plan = last_value(
        &context,
        "EXPLAIN ANALYZE SELECT approx_percentile(x, 0.5) FROM t GROUP BY g",
    )
    .await?;
    let line = plan
        .lines()
        .find(|line| line.contains("PercentileExec"))
        .ok_or("no operator")?;
    assert!(
        line.contains("output_rows=6,") && line.contains("gpu_launches="),
        "{plan}"
    );
    cluster.assert_all_worked(device)
}

/// What stays in the session sends nothing, and its plan has no stages.
async fn placement() -> Result {
    let (cluster, files) = (Cluster::start(Device::CPU)?, Files::write(TABLES).await?);
    let context = cluster.session(Device::CPU, &files).await?;
    query(
        &context,
        "CREATE TABLE held AS SELECT value AS id, [value, 1] AS v FROM range(50)",
    )
    .await?;
    for (setting, sql) in [
        ("auto", "SELECT * FROM knn_join(held, v, held, v)"),
        (
            "auto",
            "SELECT * FROM near_duplicates(docs, v, id, radius => 1)",
        ),
        ("never", "SELECT approx_percentile(x, 0.5) FROM docs"),
    ] {
        query(&context, &format!("SET cuda.distribute = '{setting}'")).await?;
        let plan = last_value(&context, &format!("EXPLAIN {sql}")).await?;
        assert!(!plan.contains("Stage"), "{plan}");
        assert!(query(&context, sql).await?.num_rows() > 0);
    }
    assert_eq!(cluster.counters("worker_tasks")?, [1, 1, 1]);
    Ok(())
}

async fn settings() -> Result {
    let (cluster, files) = (Cluster::start(Device::CPU)?, Files::write(TABLES).await?);
    let context = cluster.session(Device::CPU, &files).await?;
    query(&context, "SET datafusion.execution.batch_size = 7").await?;
    let batches = context.sql("SELECT id FROM docs").await?.collect().await?;
    assert_eq!(batches.iter().map(RecordBatch::num_rows).max(), Some(7));

    query(&context, "SET cuda.rewrite = false").await?;
    let overflowing = "SELECT max(array_distance([x * 1e200], [0])) FROM docs";
    assert_eq!(last_value(&context, overflowing).await?, "inf");

    // The workers were started on the CPU. Now they lack either a GPU or its memory.
    query(&context, "SET cuda.device = 'gpu'").await?;
    query(&context, "SET cuda.memory_limit = 1").await?;
    for sql in [
        "SELECT l2_distance(v, v) FROM docs",
        "SELECT approx_percentile(x, 0.5) FROM docs",
    ] {
        let error = query(&context, sql).await.expect_err(sql);
        let error = error.message().unwrap_or_default();
        assert!(
            error.contains("from the worker at") && error.contains("GPU"),
            "{error}"
        );
    }
    cluster.assert_all_worked(Device::CPU)
}
