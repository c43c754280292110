//! The search handle.

use datafusion::arrow::compute::concat_batches;
use datafusion::common::exec_datafusion_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion_cuda::{SearchHandle, SearchOptions};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;

use crate::arrow::Rows;
use crate::context::Context;
use crate::error::Result;
use crate::runtime::{self, wait};

#[pyclass(frozen, module = "datafusion_cuda._native")]
pub struct Search(SearchHandle);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options {
    k: Option<usize>,
    radius: Option<f64>,
    recall: Option<f64>,
    algorithm: Option<String>,
    precision: Option<String>,
    filter: Option<String>,
    columns: Option<Vec<String>>,
}

#[pymethods]
impl Search {
    #[new]
    fn new(py: Python<'_>, context: &Context, table: String, options: Options) -> Result<Self> {
        let context = context.0.clone();
        let options = SearchOptions {
            k: options.k,
            radius: options.radius,
            recall: options.recall,
            algorithm: options.algorithm,
            precision: options.precision,
            filter: options.filter,
            columns: options.columns,
        };
        wait(py, async move {
            SearchHandle::open(&context, table, options).await
        })
        .map(Self)
    }

    /// Runs on the caller's thread: a hand-over to another would take as long as the search.
    fn search_one(&self, py: Python<'_>, query: PyBuffer<f32>) -> Result<Rows> {
        runtime::refuse_a_fork()?;
        let query = query.to_vec(py)?;
        Ok(py.detach(|| self.0.search_one(&query))?.into())
    }

    /// `queries` is a table with one column.
    fn search(&self, queries: &Bound<'_, PyAny>) -> Result<Rows> {
        let (handle, rows) = (self.0.clone(), Rows::import(queries)?);
        let search = move || handle.search(concat_batches(&rows.schema, &rows.batches)?.column(0));
        let found = wait(queries.py(), async move {
            let outcome = SpawnedTask::spawn_blocking(search).join_unwind().await;
            outcome.map_err(|error| exec_datafusion_err!("the search stopped: {error}"))?
        });
        found.map(Rows::from)
    }

    fn refresh(&self, py: Python<'_>) -> Result<()> {
        let handle = self.0.clone();
        wait(py, async move { handle.refresh().await })
    }
}
