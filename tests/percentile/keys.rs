//! Keys of every kind of layout and length make the groups that DataFusion's own aggregate does.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use rand::prelude::*;

use super::{Layout, numbers};
use crate::suite::{Device, Result, Suite, query};

const ROWS: usize = 120_000;

pub fn add(suite: &mut Suite) {
    suite.on_each_device("percentile::keys_of_any_kind", keys_of_any_kind);
}

/// Most are short. Others differ only past the end of those, or by a trailing zero byte.
fn text(rng: &mut StdRng) -> Option<String> {
    let stem = format!("{:0>1$}", rng.random_range(0..30), rng.random_range(0..15));
    match rng.random_range(0..100) {
        0 => None,
        1 => Some(String::new()),
        2 => Some(stem + "\0"),
        3 | 4 => Some("é".repeat(rng.random_range(4..140)) + &stem),
        _ => Some(stem),
    }
}

async fn keys_of_any_kind(device: Device) -> Result {
    let rng = &mut StdRng::seed_from_u64(3);
    let number = |rng: &mut StdRng| rng.random_bool(0.95).then(|| rng.random_range(-1..2));
    let columns: [(_, ArrayRef); 3] = [
        (
            "s",
            Arc::new(StringArray::from_iter((0..ROWS).map(|_| text(rng)))),
        ),
        (
            "n",
            Arc::new(Int64Array::from_iter((0..ROWS).map(|_| number(rng)))),
        ),
        (
            "x",
            Arc::new(Float64Array::from_iter_values(
                (0..ROWS).map(|_| rng.random()),
            )),
        ),
    ];
    let layout = Layout {
        partitions: 2,
        batch_rows: 5000,
    };
    let context = layout.session(device, &RecordBatch::try_from_iter(columns)?)?;
    for keys in [
        "s",
        "arrow_cast(s, 'LargeUtf8')",
        "arrow_cast(s, 'Utf8View')",
        "arrow_cast(s, 'Dictionary(Int32, Utf8)')",
        "n, s",
        "n::TINYINT, (-n)::DECIMAL(30, 2), left(s, 2)",
        "arrow_cast(n, 'Dictionary(Int8, Int64)'), arrow_cast(s, 'Utf8View')",
    ] {
        let ends = |least: &str, greatest: &str| {
            format!("SELECT {least} AS a, {greatest} AS b, count(*) AS c FROM t GROUP BY {keys}")
        };
        let ours = ends("approx_percentile(x, 0)", "approx_percentile(x, 1)");
        let both = format!("{ours} UNION ALL {}", ends("min(x)", "max(x)"));
        let sql = format!("SELECT DISTINCT count(*) FROM ({both}) GROUP BY a, b, c");
        assert_eq!(
            numbers(query(&context, &sql).await?.column(0))?,
            [2.0],
            "{keys}"
        );
    }
    Ok(())
}
