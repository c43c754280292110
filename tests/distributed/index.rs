//! A stored index is searched by segment, and approximate searches keep their recall.

use std::fs;

use datafusion::prelude::SessionContext;

use super::answers::TABLES;
use super::{Cluster, Files, last_value, lines};
use crate::suite::{Device, Result, Suite, block_on, query};

pub fn add(suite: &mut Suite) {
    suite.for_each_device("workers::index", |device| block_on(index(device)));
    suite.for_each_device("workers::recall", |device| block_on(recall(device)));
}

async fn create_index(context: &SessionContext, files: &Files, options: &str) -> Result {
    let location = files.path().join("ix");
    let sql = format!(
        "CREATE EXTERNAL TABLE ix STORED AS VECTOR_INDEX LOCATION '{}' {options}",
        location.display()
    );
    query(context, &sql).await.map(drop)
}

/// Each query runs on the index with workers, and on a plain table with the same rows without.
async fn index(device: Device) -> Result {
    const SEARCHES: [&str; 4] = [
        "SELECT query_id, match_id, rank, distance FROM knn_join(asked, v, ix, v, k => 5, id => id)",
        "SELECT id, x, rank FROM ann_search((SELECT * FROM ix WHERE g = (SELECT min(g) + 1 FROM asked)), v, [1, 2, 0, 4, 1], k => 30, id => id, recall => 1)",
        "SELECT id FROM ix ORDER BY l2_distance(v, [3, 3, 3, 3, 3]) NULLS FIRST, id LIMIT 20;",
        "SELECT g, count(*), sum(id) FROM ix GROUP BY g",
    ];
    let (cluster, files) = (Cluster::start(device)?, Files::write(TABLES).await?);
    let (alone, spread) = (
        files.session(Device::CPU).await?,
        cluster.session(device, &files).await?,
    );
    create_index(
        &spread,
        &files,
        "OPTIONS ('from' 'docs', 'segment_rows' '200')",
    )
    .await?;
    query(&alone, "CREATE TABLE ix AS SELECT * FROM docs").await?;
    let plan = last_value(&spread, &format!("EXPLAIN {}", SEARCHES[0])).await?;
    let on_workers = plan.rsplit_once("NetworkShuffleExec").unwrap_or_default().1;
    assert!(
        on_workers.contains("input_tasks=3") && on_workers.contains("index=file:"),
        "{plan}"
    );

    for change in [
        "SELECT 1",
        "DELETE FROM ix WHERE id % 3 = 0",
        "INSERT INTO ix SELECT id + 2000, g, x, v FROM docs WHERE id < 300",
    ] {
        assert_eq!(lines(&spread, change).await?, lines(&alone, change).await?);
        for sql in SEARCHES {
            assert_eq!(
                lines(&spread, sql).await?,
                lines(&alone, sql).await?,
                "{change}\n{sql}"
            );
        }
    }

    // A new session reads no segment, and the workers still have theirs.
    let reopened = cluster.session(device, &files).await?;
    create_index(&reopened, &files, "").await?;
    fs::remove_dir_all(files.path().join("ix/data"))?;
    for sql in SEARCHES {
        assert_eq!(
            lines(&reopened, sql).await?,
            lines(&alone, sql).await?,
            "{sql}"
        );
    }
    cluster.assert_all_worked(device)
}

async fn recall(device: Device) -> Result {
    let coordinates = (1..=8).map(|axis| format!("sin(value * {axis}.{axis}7 * (value % 13 + 1))"));
    let rows = format!(
        "SELECT value AS id, to_vector([{}]) AS v FROM range(9000)",
        Vec::from_iter(coordinates).join(", ")
    );
    let (cluster, files) = (
        Cluster::start(device)?,
        Files::write(&[("t", &rows)]).await?,
    );
    let context = cluster.session(device, &files).await?;
    create_index(
        &context,
        &files,
        "OPTIONS ('from' 't', 'algorithm' 'ivf', 'segment_rows' '3000')",
    )
    .await?;
    let asked = "(SELECT * FROM t WHERE id % 9 = 0)";
    for (columns, call) in [
        ("query_id, match_id", format!("knn_join({asked}, v, ix, v")),
        ("query_id, match_id", format!("knn_join({asked}, v, t, v")),
        ("src, dst", "knn_graph(t, v, id".to_owned()),
    ] {
        let sql = format!(
            "WITH found (a, b) AS (SELECT {columns} FROM {call}, algorithm => 'ivf', recall => 0.9)), \
                  truth (a, b) AS (SELECT {columns} FROM {call})) \
             SELECT count(truth.a)::DOUBLE / count(*) FROM found LEFT JOIN truth USING (a, b) \
             HAVING count(*) IN (10000, 90000)"
        );
        let recall: f64 = last_value(&context, &sql).await?.parse()?;
        assert!((0.89..1.0).contains(&recall), "{call}: {recall}");
    }
    cluster.assert_all_worked(device)
}
