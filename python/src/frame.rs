//! A query that has not run yet. Its expressions are text: a column's name, or else SQL.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::config::TableParquetOptions;
use datafusion::common::{Column, JoinType, ScalarValue, exec_datafusion_err};
use datafusion::config::CsvOptions;
use datafusion::dataframe::DataFrameWriteOptions;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::functions::expr_fn::coalesce;
use datafusion::logical_expr::{Expr, LogicalPlan, SortExpr, lit};
use datafusion::prelude::{DataFrame, make_array};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use datafusion_cuda::{DataFrameExt, NeighborOptions};
use futures::TryStreamExt;
use pyo3::prelude::*;

use crate::arrow::Rows;
use crate::error::Result;
use crate::runtime::wait;

#[pyclass(frozen, module = "datafusion_cuda._native")]
pub struct Frame(pub DataFrame);

/// The value of a table function's option.
#[derive(FromPyObject)]
enum Setting {
    Text(String),
    Flag(bool),
    Integer(i64),
    Number(f64),
    Columns(Vec<String>),
}

type Settings = HashMap<String, Setting>;

impl Frame {
    fn expr(&self, text: &str) -> DataFusionResult<Expr> {
        match self.0.schema().has_column_with_unqualified_name(text) {
            true => Ok(Column::from_name(text).into()),
            false => self.0.parse_sql_expr(text),
        }
    }

    fn exprs(&self, texts: &[String]) -> DataFusionResult<Vec<Expr>> {
        texts.iter().map(|text| self.expr(text)).collect()
    }

    /// An item of `ORDER BY`.
    fn sort_key(&self, text: &str) -> DataFusionResult<SortExpr> {
        if self.0.schema().has_column_with_unqualified_name(text) {
            return Ok(self.expr(text)?.sort(true, false));
        }
        let mut parser = Parser::new(&GenericDialect).try_with_sql(text)?;
        let key = parser.parse_order_by_expr()?;
        parser.expect_token(&Token::EOF)?;
        let ascending = key.options.asc.unwrap_or(true);
        let nulls_first = key.options.nulls_first.unwrap_or(!ascending);
        Ok(self
            .expr(&key.expr.to_string())?
            .sort(ascending, nulls_first))
    }

    fn then(&self, step: impl FnOnce(DataFrame) -> DataFusionResult<DataFrame>) -> Result<Self> {
        Ok(Self(step(self.0.clone())?))
    }
}

fn options(settings: Settings) -> NeighborOptions {
    let column = |name| Expr::from(Column::from_name(name));
    let add = |options: NeighborOptions, (name, value): (String, Setting)| match (&*name, value) {
        ("id", Setting::Text(id)) => options.with_id(column(id)),
        ("partition_by", Setting::Text(key)) => options.with_partition_by([column(key)]),
        ("partition_by", Setting::Columns(keys)) => {
            options.with_partition_by(keys.into_iter().map(column))
        }
        (_, Setting::Columns(texts)) => {
            options.with(&name, make_array(texts.iter().map(lit).collect()))
        }
        (_, Setting::Text(value)) => options.with(&name, lit(value)),
        (_, Setting::Flag(value)) => options.with(&name, lit(value)),
        (_, Setting::Integer(value)) => options.with(&name, lit(value)),
        (_, Setting::Number(value)) => options.with(&name, lit(value)),
    };
    settings.into_iter().fold(NeighborOptions::new(), add)
}

#[pymethods]
impl Frame {
    /// No rows, but their columns.
    fn header(&self) -> Rows {
        Rows {
            schema: Arc::clone(self.0.schema().inner()),
            batches: Vec::new(),
        }
    }

    fn select(&self, exprs: Vec<String>) -> Result<Self> {
        self.then(|frame| frame.select(self.exprs(&exprs)?))
    }

    fn drop(&self, columns: Vec<String>) -> Result<Self> {
        let columns: Vec<_> = columns.into_iter().map(Column::from_name).collect();
        self.then(|frame| frame.drop_columns(&columns))
    }

    fn filter(&self, predicate: &str) -> Result<Self> {
        self.then(|frame| frame.filter(self.expr(predicate)?))
    }

    fn with_column(&self, name: &str, expr: &str) -> Result<Self> {
        self.then(|frame| frame.with_column(name, self.expr(expr)?))
    }

    fn with_column_renamed(&self, old: &str, new: &str) -> Result<Self> {
        let (table, field) = self.0.schema().qualified_field_with_unqualified_name(old)?;
        let old = Column::from((table, field)).quoted_flat_name();
        self.then(|frame| frame.with_column_renamed(old, new))
    }

    fn aggregate(&self, keys: Vec<String>, aggregates: Vec<String>) -> Result<Self> {
        self.then(|frame| frame.aggregate(self.exprs(&keys)?, self.exprs(&aggregates)?))
    }

    fn sort(&self, keys: Vec<String>) -> Result<Self> {
        let keys = keys.iter().map(|key| self.sort_key(key));
        self.then(|frame| frame.sort(keys.collect::<DataFusionResult<_>>()?))
    }

    fn limit(&self, count: usize, offset: usize) -> Result<Self> {
        self.then(|frame| frame.limit(offset, Some(count)))
    }

    fn distinct(&self) -> Result<Self> {
        self.then(DataFrame::distinct)
    }

    fn alias(&self, name: &str) -> Result<Self> {
        self.then(|frame| frame.alias(name))
    }

    fn union(&self, other: &Self) -> Result<Self> {
        self.then(|frame| frame.union(other.0.clone()))
    }

    /// Two keys of one name become one column.
    fn join(&self, right: &Self, how: &str, keys: Vec<(String, String)>) -> Result<Self> {
        let how: JoinType = how.parse()?;
        let column = |frame: &Self, name| {
            let found = frame.0.schema().qualified_field_with_unqualified_name(name);
            found.map(|found| Expr::from(Column::from(found)))
        };
        let mut pairs = Vec::new();
        for (ours, theirs) in &keys {
            pairs.push((column(self, ours)?, column(right, theirs)?, ours == theirs));
        }
        let equalities = pairs
            .iter()
            .map(|(ours, theirs, _)| ours.clone().eq(theirs.clone()));
        let joined = self.0.clone().join_on(right.0.clone(), how, equalities)?;
        let mut columns: Vec<_> = joined
            .schema()
            .columns()
            .into_iter()
            .map(Expr::from)
            .collect();
        for (ours, theirs, _) in pairs.into_iter().filter(|pair| pair.2) {
            columns.retain(|column| *column != theirs);
            if matches!(how, JoinType::Right | JoinType::Full)
                && let Some(place) = columns.iter_mut().find(|column| **column == ours)
            {
                let (table, name) = ours.qualified_name();
                *place = coalesce(vec![ours, theirs]).alias_qualified(table, name);
            }
        }
        Ok(Self(joined.select(columns)?))
    }

    fn knn_join(&self, vec: &str, base: &Self, base_vec: &str, named: Settings) -> Result<Self> {
        let (vec, base_vec) = (self.expr(vec)?, base.expr(base_vec)?);
        self.then(|frame| frame.knn_join(vec, base.0.clone(), base_vec, options(named)))
    }

    /// `query` is a table of one value.
    fn ann_search(&self, vec: &str, query: &Bound<'_, PyAny>, named: Settings) -> Result<Self> {
        let query = Rows::import(query)?.first_row()?.into_values().next();
        let query = lit(query.unwrap_or(ScalarValue::Null));
        self.then(|frame| frame.ann_search(self.expr(vec)?, query, options(named)))
    }

    fn knn_graph(&self, vec: &str, id: &str, named: Settings) -> Result<Self> {
        self.then(|frame| frame.knn_graph(self.expr(vec)?, self.expr(id)?, options(named)))
    }

    fn near_duplicates(&self, vec: &str, id: &str, radius: f64, named: Settings) -> Result<Self> {
        let (vec, id) = (self.expr(vec)?, self.expr(id)?);
        self.then(|frame| frame.near_duplicates(vec, id, radius, options(named)))
    }

    fn pairwise_distances(
        &self,
        vec: &str,
        base: &Self,
        base_vec: &str,
        base_id: &str,
        named: Settings,
    ) -> Result<Self> {
        let (vec, base_vec, id) = (self.expr(vec)?, base.expr(base_vec)?, base.expr(base_id)?);
        self.then(|frame| {
            frame.pairwise_distances(vec, base.0.clone(), base_vec, id, options(named))
        })
    }

    fn explain(&self, verbose: bool, analyze: bool) -> Result<Self> {
        self.then(|frame| frame.explain(verbose, analyze))
    }

    fn cache(&self, py: Python<'_>) -> Result<Self> {
        wait(py, self.0.clone().cache()).map(Self)
    }

    fn count(&self, py: Python<'_>) -> Result<usize> {
        wait(py, self.0.clone().count())
    }

    /// The first rows as a table, or all of a plan's description, which takes no limit.
    fn to_text(&self, py: Python<'_>, rows: usize) -> Result<String> {
        let shown = match self.0.logical_plan() {
            LogicalPlan::Explain(_) | LogicalPlan::Analyze(_) => self.0.clone(),
            _ => self.limit(rows, 0)?.0,
        };
        wait(py, shown.to_string())
    }

    /// Partition by partition, which keeps the order of a plain scan.
    fn collect(&self, py: Python<'_>) -> Result<Rows> {
        let partitions = wait(py, self.0.clone().collect_partitioned())?;
        let batches: Vec<_> = partitions.into_iter().flatten().collect();
        Ok(match batches.first().map(|batch| batch.schema()) {
            Some(schema) => Rows { schema, batches },
            None => self.header(),
        })
    }

    fn stream(&self, py: Python<'_>) -> Result<(Rows, Batches)> {
        let stream = wait(py, self.0.clone().execute_stream())?;
        let header = Rows {
            schema: stream.schema(),
            batches: Vec::new(),
        };
        Ok((header, Batches(Arc::new(Some(stream).into()))))
    }

    fn write_parquet(&self, py: Python<'_>, path: String, compression: String) -> Result<()> {
        let (frame, mut options) = (self.0.clone(), TableParquetOptions::default());
        options.global.compression = Some(compression);
        wait(py, async move {
            frame
                .write_parquet(&path, DataFrameWriteOptions::new(), Some(options))
                .await
        })
        .map(drop)
    }

    fn write_csv(&self, py: Python<'_>, path: String, with_header: bool) -> Result<()> {
        let (frame, options) = (
            self.0.clone(),
            CsvOptions::default().with_has_header(with_header),
        );
        wait(py, async move {
            frame
                .write_csv(&path, DataFrameWriteOptions::new(), Some(options))
                .await
        })
        .map(drop)
    }

    fn write_json(&self, py: Python<'_>, path: String) -> Result<()> {
        let frame = self.0.clone();
        wait(py, async move {
            frame
                .write_json(&path, DataFrameWriteOptions::new(), None)
                .await
        })
        .map(drop)
    }

    fn write_table(&self, py: Python<'_>, name: String) -> Result<()> {
        let frame = self.0.clone();
        wait(py, async move {
            frame.write_table(&name, DataFrameWriteOptions::new()).await
        })
        .map(drop)
    }
}

/// A running query. Dropping it cancels the query.
#[pyclass(frozen, module = "datafusion_cuda._native")]
pub struct Batches(Arc<futures::lock::Mutex<Option<SendableRecordBatchStream>>>);

#[pymethods]
impl Batches {
    fn next(&self, py: Python<'_>) -> Result<Option<Rows>> {
        let slot = Arc::clone(&self.0);
        // The task holds the stream, so that Ctrl-C ends the query though a traceback holds `self`.
        let batch = wait(py, async move {
            let mut slot = slot.lock().await;
            let mut stream = slot
                .take()
                .ok_or_else(|| exec_datafusion_err!("the query has stopped"))?;
            let batch = stream.try_next().await?;
            *slot = Some(stream);
            Ok(batch)
        })?;
        Ok(batch.map(Rows::from))
    }
}
