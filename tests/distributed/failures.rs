//! Workers that die, are absent, or are given a bad address.

use std::net::TcpListener;
use std::time::Duration;

use datafusion::common::runtime::SpawnedTask;
use datafusion_cuda::distributed::use_workers;
use futures::TryStreamExt;

use super::{Cluster, Files, Worker, lines};
use crate::suite::{Device, Result, Suite, query, stdout_of};

pub fn add(suite: &mut Suite) {
    suite.test("workers::killed_while_sending", killed_while_sending);
    suite.test("workers::killed_at_any_time", killed_at_any_time);
    suite.test("workers::unreachable", unreachable);
    suite.test("workers::bad_addresses", bad_addresses);
    suite.test("workers::only_one", only_one);
}

const TABLE: &[(&str, &str)] = &[(
    "t",
    "SELECT value AS id, value % 10 AS g, (value % 301)::DOUBLE AS x, [value % 89, value % 97, value % 101] AS v FROM range(60000)",
)];

/// The result is far larger than every buffer on its way, so the worker cannot have finished.
async fn killed_while_sending() -> Result {
    let (mut cluster, files) = (Cluster::start(Device::CPU)?, Files::write(TABLE).await?);
    let context = cluster.session(Device::CPU, &files).await?;
    for setting in [
        "distributed.compression = 'none'",
        "distributed.worker_connection_buffer_budget_bytes = 1000",
        "datafusion.execution.batch_size = 100",
    ] {
        query(&context, &format!("SET {setting}")).await?;
    }
    let frame = context.sql("SELECT repeat(g::TEXT, 5000) FROM t").await?;
    let mut batches = frame.execute_stream().await?;
    batches.try_next().await?;
    cluster.0[1].kill();
    let error = batches
        .try_for_each(async |_| Ok(()))
        .await
        .expect_err("the result was cut short");
    assert!(error.to_string().contains(&cluster.0[1].url), "{error}");
    Ok(())
}

/// The worker then comes back on its port, and the session goes on.
async fn killed_at_any_time() -> Result {
    let (mut cluster, files) = (Cluster::start(Device::CPU)?, Files::write(TABLE).await?);
    let (alone, context) = (
        files.session(Device::CPU).await?,
        cluster.session(Device::CPU, &files).await?,
    );
    for sql in [
        "SELECT g, approx_percentile(x, 0.5), count(*) FROM t GROUP BY g",
        "SELECT count(*), sum(match_id) FROM knn_join((SELECT v FROM t WHERE id < 50), v, t, v, id => id)",
    ] {
        let (expected, started) = (lines(&alone, sql).await?, std::time::Instant::now());
        assert_eq!(lines(&context, sql).await?, expected);
        let whole = started.elapsed().min(Duration::from_secs(1));
        for step in 0..4 {
            let session = context.clone();
            let running = SpawnedTask::spawn(async move { lines(&session, sql).await });
            tokio::time::sleep(whole * step / 4).await;
            let worker = &mut cluster.0[step as usize % 3];
            worker.kill();
            match running.await? {
                Ok(found) => assert_eq!(found, expected),
                Err(error) => assert!(
                    error
                        .message()
                        .is_some_and(|text| text.contains(&worker.url)),
                    "{error:?}"
                ),
            }
            *worker = Worker::start(
                Device::CPU,
                worker.url.rsplit(':').next().unwrap_or_default(),
            )?;
        }
        assert_eq!(lines(&context, sql).await?, expected);
    }
    Ok(())
}

async fn unreachable() -> Result {
    let (cluster, files) = (Cluster::start(Device::CPU)?, Files::write(TABLE).await?);
    let closed = format!("http://{}", TcpListener::bind("127.0.0.1:0")?.local_addr()?);
    let mut context = cluster.session(Device::CPU, &files).await?;
    use_workers(
        &mut context,
        [&cluster.0[0].url, &closed, &cluster.0[2].url],
    )?;
    for sql in [
        "SELECT approx_percentile(x, 0.5) FROM t",
        "SELECT g, approx_percentile(x, 0.5) FROM t GROUP BY g",
        "SELECT * FROM cuda_workers()",
    ] {
        let error = query(&context, sql).await.expect_err(sql);
        let error = error.message().unwrap_or_default();
        assert!(
            error.contains(&format!("the worker at {closed} cannot be reached")),
            "{error}"
        );
    }
    Ok(())
}

async fn bad_addresses() -> Result {
    let taken = TcpListener::bind("127.0.0.1:0")?;
    let port = taken.local_addr()?.port().to_string();
    for (flags, complaint) in [
        (&["--worker", &port][..], "cannot listen on"),
        (
            &["--worker", "127.0.0.1:99999"],
            "cannot listen on 127.0.0.1:99999",
        ),
        (
            &["--workers", "ftp://127.0.0.1:1", "-c", "SELECT 1"],
            "is not a worker's URL",
        ),
        (
            &["--workers", "", "-c", "SELECT 1"],
            "is not a worker's URL",
        ),
    ] {
        let error = stdout_of(Device::CPU.shell().args(flags)).expect_err(complaint);
        assert!(
            error.message().is_some_and(|text| text.contains(complaint)),
            "{error:?}"
        );
    }
    let mut shell = Device::GPU.shell();
    let error = stdout_of(
        shell
            .env("DATAFUSION_CUDA_ORDINAL", "999")
            .args(["--worker", "0"]),
    );
    assert!(error.is_err_and(|error| error.message().is_some_and(|text| text.contains("GPU"))));
    Ok(())
}

async fn only_one() -> Result {
    let cluster = Cluster(vec![Worker::start(Device::CPU, "0")?]);
    let files = Files::write(TABLE).await?;
    let sql = "SELECT g, approx_percentile(x, 0.5) FROM t GROUP BY g";
    let (alone, context) = (
        files.session(Device::CPU).await?,
        cluster.session(Device::CPU, &files).await?,
    );
    assert_eq!(lines(&context, sql).await?, lines(&alone, sql).await?);
    assert!(matches!(cluster.counters("worker_tasks")?[..], [tasks] if tasks > 1));
    Ok(())
}
