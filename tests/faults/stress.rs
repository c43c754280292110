//! Many sessions at once, a third of whose queries are cancelled. `STRESS_SECONDS` sets how long.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs};

use datafusion::common::runtime::JoinSet;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio::time::{sleep, timeout};

use super::{QUERIES, Workload, until_freed};
use crate::suite::{Device, Result, Suite, query};

/// Each of these would run for minutes or days.
const ENDLESS: [&str; 5] = [
    "SELECT approx_percentile(value, 0.5) FROM range(1000000000000000)",
    "SELECT approx_percentile(value, 0.5) FROM range(1000000000000000) GROUP BY value % 64",
    "SELECT gbdt_train(x, [g, x % 7], {num_iterations: 100000, max_depth: 2}) FROM numbers",
    "SELECT max(distance) FROM knn_join((SELECT [sin(value), 0.5] AS q FROM range(1000000000000000)), q, points, place)",
    "SELECT max(distances[1]) FROM pairwise_distances((SELECT [sin(value), 0.5] AS q FROM range(1000000000000000)), q, few, place, id)",
];

pub fn add(suite: &mut Suite) {
    suite.test("cpu::faults::stress", async || {
        stress(Device::CPU, 6).await.map(drop)
    });
    // Alone in its process, it can also be held to a time and a size.
    suite.alone_on_gpu("faults::stress", async || {
        let outcome = stress(Device::GPU, 64).await?;
        println!("{outcome:?}");
        assert!(outcome.slowest_cancel < Duration::from_secs(1));
        assert!(outcome.resident[1] < outcome.resident[0] * 3 / 2);
        Ok(())
    });
}

#[derive(Debug, Default)]
struct Outcome {
    answered: usize,
    cancelled: usize,
    slowest_cancel: Duration,
    /// The process's most pages in each half of the run.
    resident: [usize; 2],
}

async fn stress(device: Device, sessions: u64) -> Result<Outcome> {
    let seconds = env::var("STRESS_SECONDS").map_or(Ok(2), |text| text.parse())?;
    let length = Duration::from_secs(seconds);
    let workload = Arc::new(Workload::new().await?);
    // Compiling cannot be cancelled, so it is done first.
    let session = workload.session(device);
    for index in 0..QUERIES.len() {
        workload.run(&session, index).await?;
    }
    for sql in ENDLESS.into_iter().filter(|_| device.is_gpu()) {
        let wait = Duration::from_millis(200);
        assert!(timeout(wait, query(&session, sql)).await.is_err(), "{sql}");
        until_freed(&session).await?;
    }

    let (start, mut clients) = (Instant::now(), JoinSet::new());
    for seed in 0..sessions {
        clients.spawn(client(Arc::clone(&workload), device, seed, start + length));
    }
    let mut total = Outcome::default();
    while start.elapsed() < length {
        let most = &mut total.resident[usize::from(2 * start.elapsed() > length)];
        *most = resident_pages().unwrap_or(1).max(*most);
        sleep(Duration::from_millis(20)).await;
    }
    while let Some(outcome) = timeout(Duration::from_secs(60), clients.join_next()).await? {
        let outcome = outcome??;
        total.answered += outcome.answered;
        total.cancelled += outcome.cancelled;
        total.slowest_cancel = total.slowest_cancel.max(outcome.slowest_cancel);
    }
    assert!(total.answered > 0 && total.cancelled > 0, "{total:?}");
    if device.is_gpu() {
        workload.close().await?;
    }
    Ok(total)
}

async fn client(
    workload: Arc<Workload>,
    device: Device,
    seed: u64,
    end: Instant,
) -> Result<Outcome> {
    let (session, mut outcome) = (workload.session(device), Outcome::default());
    let mut rng = SmallRng::seed_from_u64(seed);
    for turn in seed.. {
        let index = rng.random_range(0..QUERIES.len());
        if turn % 3 > 0 {
            workload.run(&session, index).await?;
            outcome.answered += 1;
        } else {
            // Half are ordinary queries, so that every feature is cut short.
            let sql = ENDLESS.get(rng.random_range(0..2 * ENDLESS.len()));
            let longest = if sql.is_some() { 300_000 } else { 30_000 };
            let wait = Duration::from_micros(rng.random_range(0..longest));
            let deadline = Instant::now() + wait;
            match timeout(wait, query(&session, sql.unwrap_or(&QUERIES[index].1))).await {
                Ok(finished) => drop(finished?),
                Err(_) => {
                    until_freed(&session).await?;
                    outcome.slowest_cancel = outcome.slowest_cancel.max(deadline.elapsed());
                    outcome.cancelled += 1;
                }
            }
        }
        if Instant::now() > end && outcome.cancelled > 0 {
            break;
        }
    }
    Ok(outcome)
}

fn resident_pages() -> Option<usize> {
    let figures = fs::read_to_string("/proc/self/statm").ok()?;
    figures.split(' ').nth(1)?.parse().ok()
}
