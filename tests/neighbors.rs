//! Neighbour joins against DataFusion's own plans, on seeded tables, and the operator's conduct.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::{ArrayRef, Int64Array, ListArray, RecordBatch};
use datafusion::arrow::datatypes::{Float64Type, SchemaRef};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::datasource::MemTable;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::functions_nested::distance::array_distance_udf;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::ExprFunctionExt;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::physical_plan::{collect, displayable};
use datafusion::prelude::{DataFrame, JoinType, SessionConfig, SessionContext, col, lit};
use futures::{StreamExt, TryStreamExt, stream};
use rand::prelude::*;

use crate::suite::{Device, Result, Suite, query};

pub fn add(suite: &mut Suite) {
    suite.on_each_device(
        "neighbors::joins_equal_a_brute_force",
        joins_equal_a_brute_force,
    );
    suite.on_each_device(
        "neighbors::rewrites_keep_the_answer",
        rewrites_keep_the_answer,
    );
    suite.on_each_device("neighbors::lateral_equals_qualify", lateral_equals_qualify);
    suite.on_each_device(
        "neighbors::data_frames_are_rewritten",
        data_frames_are_rewritten,
    );
    suite.on_each_device("neighbors::partitions_are_one_job", partitions_are_one_job);
    suite.on_each_device(
        "neighbors::invalid_vectors_are_counted",
        invalid_vectors_are_counted,
    );
    suite.on_each_device("neighbors::queries_stream_through", queries_stream_through);
    suite.test(
        "neighbors::other_plans_are_left_alone",
        other_plans_are_left_alone,
    );
    suite.test(
        "neighbors::the_base_is_charged_to_the_pool",
        the_base_is_charged_to_the_pool,
    );
}

/// Maps a row's number and a small integer to a value. Powers of two keep every sum exact, so that
/// equal distances are equal on both devices, and ties have one right order.
type Shape = fn(i64, f64) -> f64;

const PLAIN: Shape = |_, x| x;
const HOSTILE: [Shape; 4] = [
    |_, x| 2f64.powi(40) + x,
    |_, x| x * 2f64.powi(-300),
    |row, x| x * 4f64.powi(row as i32 % 11),
    |row, x| if row % 5 == 0 { x } else { 70_000.0 },
];

/// `id`, `zip` and `v`, out of order, with NULL keys, copies and invalid vectors.
fn batch(seed: u64, rows: i64, shape: Shape) -> RecordBatch {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut ids = Vec::from_iter(0..rows);
    ids.shuffle(&mut rng);
    let zips: Int64Array = (0..rows)
        .map(|_| Some(rng.random_range(0..6)).filter(|&zip| zip > 0))
        .collect();
    let vectors = (0..rows).map(|row| match rng.random_range(0..30) {
        0 => None,
        1 => Some(vec![Some(f64::NAN); 4]),
        _ => Some(
            (0..4)
                .map(|_| Some(shape(row, rng.random_range(-3..4).into())))
                .collect(),
        ),
    });
    let vectors = ListArray::from_iter_primitive::<Float64Type, _, _>(vectors);
    let columns: [(_, ArrayRef); 3] = [
        ("id", Arc::new(Int64Array::from(ids))),
        ("zip", Arc::new(zips)),
        ("v", Arc::new(vectors)),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

/// The tables `a` and `b`, each in three partitions.
fn with_tables(
    context: SessionContext,
    seed: u64,
    rows: [i64; 2],
    shape: Shape,
) -> Result<SessionContext> {
    for (name, seed, rows) in [("a", 2 * seed, rows[0]), ("b", 2 * seed + 1, rows[1])] {
        let (batch, third) = (batch(seed, rows, shape), rows as usize / 3);
        let partitions = (0..3)
            .map(|part| vec![batch.slice(part * third, third)])
            .collect();
        context.register_table(
            name,
            Arc::new(MemTable::try_new(batch.schema(), partitions)?),
        )?;
    }
    Ok(context)
}

/// The sorted rows of a result, and its plan.
async fn run(frame: DataFrame) -> Result<(Vec<Vec<String>>, String)> {
    let task = Arc::new(frame.task_ctx());
    let plan = frame.create_physical_plan().await?;
    let mut rows = Vec::new();
    for batch in collect(Arc::clone(&plan), task).await? {
        for row in 0..batch.num_rows() {
            let cells = batch
                .columns()
                .iter()
                .map(|column| array_value_to_string(column, row));
            rows.push(cells.collect::<std::result::Result<_, _>>()?);
        }
    }
    rows.sort();
    Ok((rows, displayable(plan.as_ref()).indent(false).to_string()))
}

/// Checks that `sql` is a search, and gives the rows of `oracle` as DataFusion runs it on the CPU.
async fn assert_same(context: &SessionContext, sql: &str, oracle: &str) -> Result {
    let (rows, plan) = run(context.sql(sql).await?)
        .await
        .map_err(|error| format!("{sql}: {error:?}"))?;
    assert!(plan.contains("KnnJoinExec"), "{sql} is no search:\n{plan}");
    let stock = SessionContext::new_with_state(context.state());
    query(&stock, "SET cuda.rewrite = false").await?;
    query(&stock, "SET cuda.device = 'cpu'").await?;
    let (expected, stock_plan) = run(stock.sql(oracle).await?).await?;
    assert!(
        !stock_plan.contains("KnnJoinExec") && !expected.is_empty(),
        "{oracle} is no oracle"
    );
    assert!(
        rows == expected,
        "{sql}\n{plan}\ngave {rows:?}\nbut not {expected:?}"
    );
    Ok(())
}

async fn joins_equal_a_brute_force(device: Device) -> Result {
    let cases = [
        ("l2", "k => 5", "", "rank <= 5"),
        (
            "squared_l2",
            "k => 3, partition_by => [zip]",
            "AND a.zip = b.zip",
            "rank <= 3",
        ),
        (
            "l1",
            "k => 40, radius => 4",
            "AND l1_distance(a.v, b.v) <= 4",
            "rank <= 40",
        ),
    ];
    for (seed, shape) in (0..).zip(HOSTILE) {
        let context = with_tables(device.context(), seed, [30, 1500], shape)?;
        for (metric, options, condition, limit) in cases {
            let sql = format!(
                "SELECT query_id, match_id, rank, distance
                 FROM knn_join(a, v, b, v, metric => '{metric}', id => id, precision => 'fp16', {options})"
            );
            let oracle = format!(
                "SELECT a.id, b.id, row_number() OVER (PARTITION BY a.id ORDER BY {metric}_distance(a.v, b.v), b.id) AS rank,
                        {metric}_distance(a.v, b.v)
                 FROM a, b WHERE {metric}_distance(a.v, b.v) IS NOT NULL {condition} QUALIFY {limit}"
            );
            assert_same(&context, &sql, &oracle).await?;
        }
    }
    Ok(())
}

/// In these, `DIST` is a distance from `a` to `b`.
const REWRITTEN: &[&str] = &[
    "SELECT a.id, b.id FROM a, b QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY DIST, b.id) <= 5",
    "SELECT a.id, b.id, DIST FROM b, a QUALIFY 3 > row_number() OVER (PARTITION BY a.id ORDER BY DIST, b.zip DESC, b.id)",
    "SELECT * FROM a, b QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY DIST NULLS FIRST, b.id) = 9",
    "SELECT a.zip, a.id, b.id FROM a, b QUALIFY row_number() OVER (PARTITION BY a.zip ORDER BY DIST, a.id, b.id) <= 7",
    "SELECT a.id, b.id FROM a, b QUALIFY row_number() OVER (ORDER BY DIST, b.id, a.id) BETWEEN 4 AND 20",
    "SELECT a.id, b.id, DIST FROM a JOIN b USING (zip) QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY DIST, b.id) < 60",
    "SELECT a.id, b.id, DIST AS d FROM a LEFT JOIN b ON a.zip = b.zip AND a.id % 3 = 0 AND b.id > 9
     QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY d, b.id) <= 2",
    "SELECT a.id, b.id FROM a, b WHERE b.id % 40 = a.id % 50 + 1 OR b.id < a.id - 20
     QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY DIST, b.id) <= 3",
    "SELECT a.id, b.id FROM a, b WHERE DIST > 0 AND DIST <= 2 AND a.id + b.id > (SELECT avg(id) FROM b)
     QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY DIST, b.id) <= 4",
    "SELECT x, y, gap, n FROM (
         SELECT x, y, gap, row_number() OVER (PARTITION BY x ORDER BY gap, y) AS n
         FROM (SELECT a.id AS x, b.id AS y, DIST AS gap FROM a CROSS JOIN b)
     ) WHERE n <= 3 AND y > 5 ORDER BY gap, x, y LIMIT 50",
    "SELECT a.id, b.id FROM a, even b QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY DIST, b.id) <= 2",
    "SELECT a.id, b.id, dot_distance(b.v, a.v), inner_product(a.v, b.v) FROM a, b WHERE a.v[1] < 9 AND b.v[1] < 9
     QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY inner_product(a.v, b.v) DESC, b.id) <= 2",
    "SELECT a.id, b.id, DIST FROM a JOIN b ON a.id < b.id AND DIST < 2",
    "SELECT a.zip, count(*), min(DIST) FROM a, b WHERE 3 >= DIST AND a.zip = b.zip GROUP BY 1",
    "SELECT a.id, b.id, DIST FROM a LEFT JOIN b ON DIST <= 1 AND a.zip <> b.zip",
    "SELECT a.id, b.id FROM a RIGHT JOIN b ON DIST <= 1",
    "SELECT a.id, b.id FROM b a JOIN b ON a.id < b.id AND cosine_distance(a.v, b.v) < 0.0313 AND a.v[1] < 9 AND b.v[1] < 9",
    "SELECT a.id, b.id FROM a JOIN b ON inner_product(a.v, b.v) > 15 WHERE a.v[1] < 9 AND b.v[1] < 9",
    "SELECT a.id, b.id FROM a JOIN b ON minkowski_distance(a.v, b.v, 3) < 1.5",
    "SELECT a.id, b.id FROM a JOIN b ON DIST < (SELECT count(*) / 20 FROM a)",
    "SELECT a.id, b.id FROM a JOIN b ON 1 - cosine_distance(a.v, b.v) >= 0.9687 WHERE a.v[1] < 9 AND b.v[1] < 9",
    "SELECT a.id, b.id, c.id FROM a, b, a c WHERE DIST < 2 AND l2_distance(c.v, b.v) < 2",
    "SELECT a.id, b.id FROM a, LATERAL (SELECT * FROM b WHERE DIST < 2) b",
    "SELECT a.id, b.id FROM a, b WHERE a.id + b.id > (SELECT avg(id) FROM b)
     QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY DIST, b.id) <= 4",
    "SELECT id FROM a WHERE id IN (SELECT b.id FROM a JOIN b ON DIST < 2)",
];

async fn rewrites_keep_the_answer(device: Device) -> Result {
    for (seed, distance) in [(10, "l2_distance(a.v, b.v)"), (11, "l1_distance(b.v, a.v)")] {
        let context = with_tables(device.context(), seed, [45, 210], PLAIN)?;
        query(
            &context,
            "CREATE VIEW even AS SELECT id / 2 AS id, v FROM b WHERE id % 2 = 0",
        )
        .await?;
        for sql in REWRITTEN {
            let sql = sql.replace("DIST", distance);
            assert_same(&context, &sql, &sql).await?;
        }
    }
    Ok(())
}

async fn lateral_equals_qualify(device: Device) -> Result {
    let context = with_tables(device.context(), 20, [45, 210], PLAIN)?;
    let conditions = [
        "true",
        "b.zip = a.zip",
        "b.id <> a.id AND b.id > 3",
        "a.id % 2 = 0 AND b.id < a.id",
        "DIST < 2",
        "b.id IN (SELECT id FROM a)",
    ];
    let pages = [
        ("JOIN", "DIST, b.id", "LIMIT 4", "<= 4"),
        (
            "JOIN",
            "d NULLS FIRST, b.id DESC",
            "LIMIT 3 OFFSET 1",
            "BETWEEN 2 AND 4",
        ),
        ("LEFT JOIN", "DIST, b.id", "LIMIT 50", "<= 50"),
    ];
    for condition in conditions {
        for (join, order, limit, ranks) in pages {
            let sql = format!(
                "SELECT a.id, n.id, n.d, n.total FROM a {join} LATERAL (
                     SELECT b.id, DIST AS d, a.id + b.id AS total FROM b WHERE {condition} ORDER BY {order} {limit}) n ON true"
            );
            let oracle = format!(
                "SELECT a.id, b.id, DIST AS d, a.id + b.id
                 FROM a {join} b ON {condition}
                 QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY {order}) {ranks}"
            );
            // DataFusion cannot run a subquery in a left join's condition.
            let oracle = oracle.replace("b.id IN (SELECT id FROM a)", "b.id < 45");
            let [sql, oracle] =
                [sql, oracle].map(|sql| sql.replace("DIST", "l2_distance(a.v, b.v)"));
            assert_same(&context, &sql, &oracle).await?;
        }
    }
    Ok(())
}

async fn data_frames_are_rewritten(device: Device) -> Result {
    let context = with_tables(device.context(), 30, [45, 210], PLAIN)?;
    let (a, b) = (context.table("a").await?, context.table("b").await?);
    let distance = array_distance_udf().call(vec![col("a.v"), col("b.v")]);
    let order = vec![
        distance.clone().sort(true, false),
        col("b.id").sort(true, false),
    ];
    let number = row_number()
        .partition_by(vec![col("a.id")])
        .order_by(order)
        .build()?;
    let nearest = a
        .clone()
        .join_on(b.clone(), JoinType::Inner, [lit(true)])?
        .window(vec![number.alias("n")])?;
    let frames = [
        (
            nearest.filter(col("n").lt_eq(lit(3)))?,
            "QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY l2_distance(a.v, b.v), b.id) <= 3",
        ),
        (
            a.join_on(b, JoinType::Inner, [distance.lt(lit(2))])?,
            "WHERE l2_distance(a.v, b.v) < 2",
        ),
    ];
    query(&context, "SET cuda.rewrite = false").await?;
    for (frame, clause) in frames {
        let (rows, plan) = run(frame.select(vec![col("a.id"), col("b.id")])?).await?;
        assert!(plan.contains("KnnJoinExec"), "{plan}");
        assert_eq!(
            rows,
            run(context
                .sql(&format!("SELECT a.id, b.id FROM a, b {clause}"))
                .await?)
            .await?
            .0
        );
    }
    Ok(())
}

/// In each of these a search would lose rows that the query can see.
async fn other_plans_are_left_alone() -> Result {
    let context = with_tables(Device::CPU.context(), 40, [9, 9], PLAIN)?;
    let tails = [
        "FROM a, b QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY DIST DESC) <= 2",
        "FROM a, b QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY DIST) > 2",
        "FROM a, b QUALIFY rank() OVER (PARTITION BY a.id ORDER BY DIST) <= 2",
        "FROM a, b QUALIFY row_number() OVER (PARTITION BY a.id, b.zip ORDER BY DIST) <= 2",
        "FROM a, b QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY b.zip, DIST) <= 2",
        "FROM a, b QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY DIST, a.id * b.id) <= 2",
        "FROM a, b QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY DIST) <= 2 OR b.id = 1",
        ", count(*) OVER () FROM a, b QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY DIST) <= 2",
        "FROM a, b QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY kl_distance(b.v, a.v)) <= 2",
        "FROM a, b WHERE random() * b.id < a.id QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY DIST) <= 2",
        "FROM a JOIN b ON DIST > 2",
        "FROM a JOIN b ON DIST < b.id",
        "FROM a JOIN b ON DIST < 2 OR a.id = b.id",
        "FROM a FULL JOIN b ON DIST < 2",
        "FROM a JOIN b ON (a.zip is not distinct from b.zip) AND DIST < 2",
    ];
    for tail in tails {
        let sql = format!(
            "SELECT a.id {}",
            tail.replace("DIST", "l2_distance(a.v, b.v)")
        );
        assert!(
            !run(context.sql(&sql).await?)
                .await?
                .1
                .contains("KnnJoinExec"),
            "{sql}"
        );
    }
    Ok(())
}

/// The metrics of the join in `EXPLAIN ANALYZE`.
async fn analyze(context: &SessionContext, sql: &str) -> Result<String> {
    let report = array_value_to_string(
        query(context, &format!("EXPLAIN ANALYZE {sql}"))
            .await?
            .column(1),
        0,
    )?;
    Ok(report
        .lines()
        .find(|line| line.contains("KnnJoinExec"))
        .ok_or("no join")?
        .to_owned())
}

async fn partitions_are_one_job(device: Device) -> Result {
    let context = device.context();
    query(&context, "CREATE TABLE t AS SELECT value AS id, value % 100000 AS part, [value, 1] AS v FROM range(400000)").await?;
    let join =
        "knn_join((SELECT * FROM t WHERE id < 100000), v, t, v, k => 2, partition_by => [part])";
    let sql =
        format!("SELECT count(*), bool_and(match_id = query_id + 100000 * (rank - 1)) FROM {join}");
    assert_eq!(run(context.sql(&sql).await?).await?.0, [["200000", "true"]]);
    let metrics = analyze(&context, &sql).await?;
    let launches = metrics.split("gpu_launches=").nth(1).ok_or("no launches")?;
    assert!(
        launches
            .split([',', ']'])
            .next()
            .ok_or("no count")?
            .parse::<u32>()?
            < 12,
        "{metrics}"
    );
    Ok(())
}

async fn invalid_vectors_are_counted(device: Device) -> Result {
    let context = device.context();
    query(&context, "CREATE TABLE t (v FLOAT[]) AS VALUES ([1, 0]), ([0, 0]), (NULL), ([1, NULL]), ([]), ([0, 1])").await?;
    let metrics = analyze(
        &context,
        "SELECT * FROM knn_join(t, v, t, v, metric => 'cosine')",
    )
    .await?;
    for expected in [
        "output_rows=4,",
        "invalid_vectors=8",
        "estimated_recall=1",
        &format!("device={device}"),
    ] {
        assert!(metrics.contains(expected), "{metrics}");
    }
    Ok(())
}

/// One batch, and then silence.
#[derive(Debug)]
struct Endless(RecordBatch);

impl PartitionStream for Endless {
    fn schema(&self) -> &SchemaRef {
        self.0.schema_ref()
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let batches = stream::iter([Ok(self.0.clone())]).chain(stream::pending());
        Box::pin(RecordBatchStreamAdapter::new(self.0.schema(), batches))
    }
}

/// Also, dropping the result ends the join and frees its memory.
async fn queries_stream_through(device: Device) -> Result {
    let config = SessionConfig::new().with_target_partitions(1);
    let context = with_tables(
        device.context_with(config, RuntimeEnvBuilder::new()),
        50,
        [3, 210],
        PLAIN,
    )?;
    let feed = batch(51, 20, PLAIN);
    let feed = StreamingTable::try_new(feed.schema(), vec![Arc::new(Endless(feed))])?;
    context.register_table("feed", Arc::new(feed.with_infinite_table(true)))?;
    let frame = context
        .sql("SELECT query_id FROM knn_join(feed, v, b, v, k => 1, keep_unmatched => true)")
        .await?;
    let mut result = frame.execute_stream().await?;
    assert_eq!(result.try_next().await?.ok_or("no batch")?.num_rows(), 20);
    let pool = Arc::clone(&context.runtime_env().memory_pool);
    assert!(pool.reserved() > 0);
    drop(result);
    let freed = async {
        while pool.reserved() > 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    Ok(tokio::time::timeout(Duration::from_secs(10), freed).await?)
}

async fn the_base_is_charged_to_the_pool() -> Result {
    let context = Device::CPU.context_with(
        SessionConfig::new(),
        RuntimeEnvBuilder::new().with_memory_limit(100_000, 1.0),
    );
    let context = with_tables(context, 60, [3, 9000], PLAIN)?;
    let error = query(&context, "SELECT rank FROM knn_join(a, v, b, v)")
        .await
        .unwrap_err();
    assert!(
        error.message().is_some_and(
            |text| text.contains("Resources exhausted") && text.contains("KnnJoinExec")
        ),
        "{error:?}"
    );
    query(&context, "SELECT rank FROM knn_join(b, v, a, v)")
        .await
        .map(drop)
}
