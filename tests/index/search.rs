//! Searches of indexes against a brute force, and against DataFusion's own plans.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, FixedSizeListArray, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::{Float32Type, Int64Type};
use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::prelude::SessionContext;
use datafusion_cuda::{SearchHandle, SearchOptions};
use rand::prelude::*;
use rand_distr::StandardNormal;

use super::{create, line, numbers};
use crate::suite::{Device, Result, Suite, query};

pub fn add(suite: &mut Suite) {
    suite.on_each_device("index::recall_holds", recall_holds);
    suite.on_each_device(
        "index::dot_copes_with_unequal_norms",
        dot_copes_with_unequal_norms,
    );
    suite.on_each_device(
        "index::plain_tables_can_be_approximate",
        plain_tables_can_be_approximate,
    );
    suite.on_each_device(
        "index::plain_sql_keeps_its_answer",
        plain_sql_keeps_its_answer,
    );
    suite.on_each_device(
        "index::a_handle_answers_as_sql_does",
        a_handle_answers_as_sql_does,
    );
    suite.on_each_device("index::larger_than_the_budget", larger_than_the_budget);
}

const QUERIES: usize = 400;
const K: usize = 10;

/// Rows `b(id, v)` and queries `q(id, v)`. The row `id` lies in the blob `id % 50`.
struct Data {
    context: SessionContext,
    rows: Vec<Vec<f32>>,
    queries: Vec<Vec<f32>>,
    distance: fn(&[f32], &[f32]) -> f64,
}

impl Data {
    fn new(
        device: Device,
        len: usize,
        dim: usize,
        scale: impl Fn(&mut StdRng) -> f32,
    ) -> Result<Self> {
        let mut rng = StdRng::seed_from_u64(11);
        let centres: Vec<f32> = (&mut rng)
            .sample_iter(StandardNormal)
            .take(50 * dim)
            .collect();
        let draw = |id: usize| {
            let (centre, scale) = (centres[id % 50 * dim..][..dim].iter(), scale(&mut rng));
            centre
                .map(|x| scale * (x + 0.6 * rng.sample::<f32, _>(StandardNormal)))
                .collect()
        };
        let mut rows: Vec<Vec<f32>> = (0..len + QUERIES).map(draw).collect();
        let (queries, context) = (rows.split_off(len), device.context());
        for (name, vectors) in [("b", &rows), ("q", &queries)] {
            let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(0..vectors.len() as i64));
            context.register_batch(
                name,
                RecordBatch::try_from_iter([("id", ids), ("v", Arc::new(list(vectors)))])?,
            )?;
        }
        let distance = |a: &[f32], b: &[f32]| {
            a.iter()
                .zip(b)
                .map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2))
                .sum()
        };
        Ok(Self {
            context,
            rows,
            queries,
            distance,
        })
    }

    /// The share of true neighbours among the eligible rows that a `knn_join` finds. Each query must have K of those.
    async fn recall(&self, join: &str, is_eligible: impl Fn(usize, usize) -> bool) -> Result<f64> {
        let found = query(
            &self.context,
            &format!("SELECT query_id, match_id FROM {join}"),
        )
        .await?;
        let [queries, rows] = [0, 1].map(|column| {
            found
                .column(column)
                .as_primitive::<Int64Type>()
                .values()
                .iter()
                .map(|&id| id as usize)
        });
        let found: HashSet<_> = queries.zip(rows).collect();
        assert!(
            found.len() == QUERIES * K && found.iter().all(|&(query, row)| is_eligible(query, row)),
            "{join}"
        );
        let hits = |(id, query): (usize, &Vec<f32>)| {
            let eligible = (0..self.rows.len()).filter(|&row| is_eligible(id, row));
            let mut rows: Vec<_> = eligible
                .map(|row| ((self.distance)(query, &self.rows[row]), row))
                .collect();
            let (nearest, ..) = rows.select_nth_unstable_by(K, |a, b| a.0.total_cmp(&b.0));
            nearest
                .iter()
                .filter(|(_, row)| found.contains(&(id, *row)))
                .count()
        };
        Ok(self.queries.iter().enumerate().map(hits).sum::<usize>() as f64 / found.len() as f64)
    }
}

fn list(vectors: &[Vec<f32>]) -> FixedSizeListArray {
    let rows = vectors
        .iter()
        .map(|vector| Some(vector.iter().copied().map(Some)));
    FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(rows, vectors[0].len() as i32)
}

async fn text(context: &SessionContext, sql: &str) -> Result<String> {
    Ok(pretty_format_batches(&[query(context, sql).await?])?.to_string())
}

async fn recall_holds(device: Device) -> Result {
    let data = Data::new(device, 12_000, 8, |_| 1.0)?;
    query(
        &data.context,
        &create(
            "memory://ix",
            "'from' 'SELECT * FROM b WHERE id < 10000', 'algorithm' 'ivf'",
        ),
    )
    .await?;
    query(
        &data.context,
        "INSERT INTO ix SELECT * FROM b WHERE id >= 10000",
    )
    .await?;
    query(&data.context, "DELETE FROM ix WHERE id % 7 = 0").await?;
    for algorithm in ["auto", "ivf", "cagra"] {
        // The last filter passes one blob, which is not that of most queries.
        for modulus in [1, 3, 50] {
            let join = format!(
                "knn_join(q, v, (SELECT * FROM ix WHERE id % {modulus} = 0), v, recall => 0.9, algorithm => '{algorithm}')"
            );
            let recall = data
                .recall(&join, |_, row| row % 7 > 0 && row % modulus == 0)
                .await?;
            assert!(
                recall > if algorithm == "auto" { 0.88 } else { 0.8 },
                "{join}: {recall}"
            );
        }
    }
    for algorithm in ["exact", "ivf", "cagra"] {
        let plan = text(
            &data.context,
            &format!(
                "EXPLAIN ANALYZE SELECT rank FROM knn_join(q, v, ix, v, algorithm => '{algorithm}')"
            ),
        )
        .await?;
        for wanted in [
            &format!("algorithm={algorithm}"),
            &format!("queries_by_{algorithm}=400"),
            "index=memory://ix",
            "estimated_recall=",
        ] {
            assert!(plan.contains(wanted), "no {wanted} in {plan}");
        }
    }
    assert_eq!(
        data.recall("knn_join(q, v, ix, v)", |_, row| row % 7 > 0)
            .await?,
        1.0
    );
    Ok(())
}

async fn dot_copes_with_unequal_norms(device: Device) -> Result {
    let mut data = Data::new(device, 10_000, 8, |rng| {
        rng.random_range(-3.0..3.0f32).exp()
    })?;
    data.distance = |a, b| {
        -a.iter()
            .zip(b)
            .map(|(&a, &b)| f64::from(a) * f64::from(b))
            .sum::<f64>()
    };
    query(
        &data.context,
        &create(
            "memory://ix",
            "'from' 'b', 'metric' 'dot', 'algorithm' 'ivf'",
        ),
    )
    .await?;
    let recall = data
        .recall("knn_join(q, v, ix, v, algorithm => 'ivf')", |_, _| true)
        .await?;
    assert!(recall > 0.92, "{recall}");
    Ok(())
}

async fn plain_tables_can_be_approximate(device: Device) -> Result {
    let data = Data::new(device, 9000, 8, |_| 1.0)?;
    assert!(
        data.recall("knn_join(q, v, b, v, recall => 0.9)", |_, _| true)
            .await?
            > 0.88
    );
    let join = "knn_join((SELECT *, id % 3 AS part FROM q), v, (SELECT *, id % 3 AS part FROM b), v, partition_by => [part], id => id, algorithm => 'ivf')";
    assert!(data.recall(join, |query, row| query % 3 == row % 3).await? > 0.9);
    let plan = text(
        &data.context,
        &format!("EXPLAIN ANALYZE SELECT rank FROM {join}"),
    )
    .await?;
    assert!(plan.contains("queries_by_ivf=400"), "{plan}");
    Ok(())
}

/// The table has copies and invalid vectors, in several segments with deleted rows.
async fn plain_sql_keeps_its_answer(device: Device) -> Result {
    let (context, stock) = (device.context(), Device::CPU.context());
    for context in [&context, &stock] {
        let rows = "SELECT value * 37 % 1000 AS id, value % 4 AS zip, [nullif(value % 23, 0), value % 5]::FLOAT[] AS v FROM range(1000)";
        query(context, &format!("CREATE TABLE b AS {rows}")).await?;
        query(context, "CREATE TABLE a AS SELECT * FROM b WHERE id < 12").await?;
    }
    query(
        &context,
        &create("memory://ix", "'from' 'b', 'segment_rows' '300'"),
    )
    .await?;
    query(&context, "DELETE FROM ix WHERE id % 9 = 0").await?;
    query(&stock, "CREATE VIEW ix AS SELECT * FROM b WHERE id % 9 > 0").await?;
    query(&stock, "SET cuda.rewrite = false").await?;
    for sql in [
        "SELECT id FROM ix ORDER BY l2_distance(v, [3, 3]), id LIMIT 30 OFFSET 7",
        "SELECT id, l2_distance([3, 3], v) AS d FROM ix WHERE zip = 1 ORDER BY d, id DESC LIMIT 500",
        "SELECT id FROM (SELECT id + 1 AS id, v AS w FROM ix) t ORDER BY l2_distance(w, [0, 0]) NULLS FIRST, id % 10, id LIMIT 50",
        "SELECT id FROM ix ORDER BY l2_distance(v, [NULL, 0]), id LIMIT 5",
        "SELECT id FROM ix ORDER BY l2_distance(v, (SELECT v FROM a WHERE id = 1)), id LIMIT 5",
        "SELECT a.id, ix.id FROM a, ix QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY l2_distance(a.v, ix.v), ix.id) <= 5 ORDER BY 1, 2",
        "SELECT a.id, ix.id FROM a LEFT JOIN ix ON a.zip < ix.zip QUALIFY row_number() OVER (PARTITION BY a.id ORDER BY l2_distance(a.v, ix.v), ix.id) <= 3 ORDER BY 1, 2",
        "SELECT a.id, ix.id FROM a JOIN ix ON a.id < ix.id AND l2_distance(a.v, ix.v) < 9 ORDER BY 1, 2",
    ] {
        let plan = text(&context, &format!("EXPLAIN {sql}")).await?;
        assert!(
            plan.contains("algorithm=exact")
                && plan.contains("index=memory://ix")
                && !plan.contains("IndexScanExec"),
            "{sql}\n{plan}"
        );
        assert_eq!(
            text(&context, sql).await?,
            text(&stock, sql).await?,
            "{sql}"
        );
    }

    query(&context, "SET cuda.recall = 0.9").await?;
    let sql = "EXPLAIN SELECT id FROM ix ORDER BY l2_distance(v, [3, 3]) LIMIT 3";
    assert!(
        text(&context, sql)
            .await?
            .contains("algorithm=auto, recall=0.9,")
    );
    for sql in [
        "EXPLAIN SELECT * FROM knn_join(a, v, ix, v)",
        "EXPLAIN SELECT * FROM a JOIN b ON l2_distance(a.v, b.v) < 1",
    ] {
        assert!(text(&context, sql).await?.contains("algorithm=exact"));
    }
    Ok(())
}

async fn a_handle_answers_as_sql_does(device: Device) -> Result {
    let Data {
        context, queries, ..
    } = Data::new(device, 3000, 8, |_| 1.0)?;
    query(
        &context,
        &create("memory://ix", "'from' 'b', 'metric' 'cosine'"),
    )
    .await?;
    let options = SearchOptions {
        k: Some(50),
        recall: Some(1.0),
        filter: Some("id % 2 = 1".into()),
        ..SearchOptions::default()
    };
    let handle = SearchHandle::open(&context, "ix", options.clone()).await?;
    let sql = "SELECT query_id::BIGINT UNSIGNED, match_id, rank, distance
        FROM knn_join(q, v, (SELECT * FROM b WHERE id % 2 = 1), v, k => 50, metric => 'cosine') ORDER BY 1, 3";
    let (found, expected) = (handle.search(&list(&queries))?, query(&context, sql).await?);
    assert_eq!(found.columns()[..3], expected.columns()[..3]);

    // Threads without a runtime share the handle.
    std::thread::scope(|scope| {
        for (index, vector) in queries.iter().enumerate().take(16) {
            let (handle, expected) = (&handle, found.slice(50 * index, 50));
            scope.spawn(move || {
                assert_eq!(
                    handle.search_one(vector).unwrap().column(1),
                    expected.column(1)
                )
            });
        }
    });
    assert_eq!(handle.search_one(&[0.0; 8])?.num_rows(), 0);
    assert!(
        handle
            .search_one(&[1.0; 3])
            .unwrap_err()
            .to_string()
            .contains("vectors must have the same length")
    );
    query(&context, "DELETE FROM ix WHERE id > 5").await?;
    assert_eq!(handle.search_one(&queries[0])?.num_rows(), 3);

    let error = SearchHandle::open(&context, "b", options.clone())
        .await
        .unwrap_err();
    assert!(error.to_string().contains("'b' is not one"));
    let filter = Some("id".into());
    assert!(
        SearchHandle::open(&context, "ix", SearchOptions { filter, ..options })
            .await
            .is_err()
    );

    // Another session's changes wait for a refresh.
    let (folder, other) = (tempfile::tempdir()?, device.context());
    query(
        &other,
        &create(&folder, &format!("'from' '{}'", line(0, 3))),
    )
    .await?;
    query(&context, &create(&folder, "")).await?;
    let handle = SearchHandle::open(&context, "ix", SearchOptions::default()).await?;
    assert_eq!(numbers(&other, "DELETE FROM ix WHERE id = 0").await?, [1]);
    assert_eq!(handle.search_one(&[0.0, 0.0])?.num_rows(), 3);
    handle.refresh().await?;
    assert_eq!(handle.search_one(&[0.0, 0.0])?.num_rows(), 2);
    Ok(())
}

/// The vectors take 32 MB, and the device may hold 8.
async fn larger_than_the_budget(device: Device) -> Result {
    let context = device.context();
    query(&context, "SET cuda.memory_limit = '8M'").await?;
    let rows = "SELECT value AS id, array_resize([value % 250, value / 250]::FLOAT[], 128, 0::FLOAT) AS v FROM range(62500)";
    query(
        &context,
        &create("memory://ix", &format!("'from' '{rows}'")),
    )
    .await?;
    for (recall, least) in [(1.0, 100), (0.95, 90)] {
        let join = format!(
            "knn_join((SELECT * FROM ix WHERE id % 625 = 0), v, ix, v, k => 1, recall => {recall})"
        );
        assert!(
            numbers(
                &context,
                &format!("SELECT count(*) FROM {join} WHERE query_id = match_id")
            )
            .await?[0]
                >= least
        );
    }
    let peak = numbers(
        &context,
        "SELECT value FROM cuda_status() WHERE name = 'session_memory_peak'",
    )
    .await?;
    assert!(peak[0] <= 8 << 20);
    Ok(())
}
