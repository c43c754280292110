//! Vector indexes: their answers, their files, and what failures leave of them.

mod damage;
mod failures;
mod search;
mod storage;
mod vector_files;

use std::path::{Path, PathBuf};

use datafusion::arrow::array::AsArray;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::prelude::SessionContext;

use crate::suite::{Result, Suite, query};

pub fn add(suite: &mut Suite) {
    search::add(suite);
    storage::add(suite);
    failures::add(suite);
    damage::add(suite);
    vector_files::add(suite);
}

/// The rows `(id, (id, 0))` for the ids from `first` up to `end`.
fn line(first: i64, end: i64) -> String {
    format!("SELECT value AS id, [value, 0]::FLOAT[] AS v FROM range({first}, {end})")
}

/// The statement that makes the table `ix`, with options as SQL spells them, if there are any.
fn create(location: impl AsRef<Path>, options: &str) -> String {
    let location = location.as_ref().display();
    let statement =
        format!("CREATE OR REPLACE EXTERNAL TABLE ix STORED AS VECTOR_INDEX LOCATION '{location}'");
    match options {
        "" => statement,
        _ => format!("{statement} OPTIONS ({options})"),
    }
}

/// The first column of a result.
async fn numbers(context: &SessionContext, sql: &str) -> Result<Vec<i64>> {
    let column = cast(query(context, sql).await?.column(0), &DataType::Int64)?;
    Ok(column.as_primitive::<Int64Type>().values().to_vec())
}

/// The ids of an index of a line, in order, once a scan and a search have agreed on them.
async fn ids(context: &SessionContext) -> Result<Vec<i64>> {
    let scanned = numbers(context, "SELECT id FROM ix ORDER BY id").await?;
    let search = "SELECT id FROM ann_search(ix, v, [0, 0], k => 1000000) ORDER BY rank";
    assert_eq!(numbers(context, search).await?, scanned);
    Ok(scanned)
}

/// The message of a statement that must fail.
async fn refusal(context: &SessionContext, sql: &str) -> String {
    let error = query(context, sql).await.expect_err(sql);
    error.message().unwrap_or_default().to_owned()
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let pattern = format!(
        "{}/**/*",
        glob::Pattern::escape(&folder.display().to_string())
    );
    let paths = glob::glob(&pattern).unwrap().map(|path| path.unwrap());
    paths.filter(|path| path.is_file()).collect()
}
