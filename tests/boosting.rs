//! Training inside an engine: its memory pool, and cancelling.

use std::time::{Duration, Instant};

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionConfig;
use datafusion_cuda_kernels::boosting::progress;
use tokio::time::{sleep, timeout};

use crate::suite::{Device, Result, Suite, query};

/// More trees than any other test trains.
const ENDLESS: usize = 100_000;

pub fn add(suite: &mut Suite) {
    suite.on_each_device(
        "boosting::dropping_a_query_stops_training",
        dropping_a_query_stops_training,
    );
    suite.test(
        "boosting::rows_are_charged_to_the_pool",
        rows_are_charged_to_the_pool,
    );
}

async fn dropping_a_query_stops_training(device: Device) -> Result {
    let context = device.context();
    let sql = format!(
        "SELECT gbdt_train(sin(value), [value], {{num_iterations: {ENDLESS}}}) FROM range(200000)"
    );
    let is_training = || progress().is_some_and(|(_, wanted)| wanted >= ENDLESS);
    let mut training = Box::pin(query(&context, &sql));
    while !is_training() {
        assert!(
            timeout(Duration::from_millis(10), &mut training)
                .await
                .is_err(),
            "it ended by itself"
        );
    }
    drop(training);
    let dropped = Instant::now();
    while is_training() {
        assert!(
            dropped.elapsed() < Duration::from_secs(10),
            "training went on"
        );
        sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

async fn rows_are_charged_to_the_pool() -> Result {
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(8 << 20, 1.0);
    let context = Device::CPU.context_with(SessionConfig::new(), runtime);
    let sql = |rows| {
        format!("SELECT gbdt_train(value, [value], {{num_iterations: 1}}) FROM range({rows})")
    };
    query(&context, &sql(10_000)).await?;
    let refusal = query(&context, &sql(1_000_000)).await.unwrap_err();
    assert!(
        refusal
            .message()
            .is_some_and(|text| text.contains("Resources exhausted")),
        "{refusal:?}"
    );
    Ok(())
}
