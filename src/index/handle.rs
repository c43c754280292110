//! Searches an index again and again without planning a statement.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, Float32Array, LargeListArray, RecordBatch, RecordBatchOptions, UInt64Array,
};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{
    DFSchema, TableReference, internal_datafusion_err, plan_datafusion_err, plan_err,
};
use datafusion::error::Result;
use datafusion::logical_expr::lit;
use datafusion::physical_expr::expressions::col;
use datafusion::prelude::SessionContext;
use datafusion_cuda_kernels::index::Request;
use rayon::prelude::*;

use super::current::Index;
use super::formula::Formula;
use super::search::IndexFinder;
use super::table::IndexTable;
use crate::config::Settings;
use crate::neighbors::exec::answers::Answers;
use crate::neighbors::exec::finder::{Finder, Queries, Question};
use crate::neighbors::options;
use crate::planner::Options;
use crate::table::Table;
use crate::vector::{VectorColumn, check_type};

const NAME: &str = "SearchHandle";
/// The rows of a result that one thread gathers.
const GATHERED_ROWS: usize = 16_384;

/// What a [`SearchHandle`] finds. `None` gives the default of `ann_search`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SearchOptions {
    /// The most matches for a query: 10, or no limit if there is a radius.
    pub k: Option<usize>,
    /// The greatest distance of a match, inclusive.
    pub radius: Option<f64>,
    /// The share of true neighbours wanted: 0.95.
    pub recall: Option<f64>,
    /// `auto`, `exact`, `ivf` or `cagra`.
    pub algorithm: Option<String>,
    /// `auto`, `fp16` or `fp32`.
    pub precision: Option<String>,
    /// A SQL condition on the index's columns, applied before the search.
    pub filter: Option<String>,
    /// The index's columns that the result has: all but the vector.
    pub columns: Option<Vec<String>>,
}

/// A search of an index, planned once. Any number of threads may use it at a time.
///
/// It keeps the `cuda.*` settings that its context had, and sees that context's changes to the index at once.
#[derive(Debug, Clone)]
pub struct SearchHandle {
    index: Arc<Index>,
    request: Request,
    filter: Option<Formula>,
    columns: Vec<Formula>,
    schema: SchemaRef,
    settings: Settings,
}

impl SearchHandle {
    /// # Errors
    /// If `table` is not a `VECTOR_INDEX`, or an option is wrong.
    pub async fn open(
        context: &SessionContext,
        table: impl Into<TableReference>,
        options: SearchOptions,
    ) -> Result<Self> {
        let (name, state) = (table.into(), context.state());
        let provider = context.table_provider(name.clone()).await?;
        let Some(IndexTable { index, .. }) = provider.downcast_ref() else {
            return plan_err!("{NAME} needs a VECTOR_INDEX table, but '{name}' is not one");
        };
        let definition = &index.definition;
        let schema = &definition.schema;

        let names = options.columns.clone().unwrap_or_else(|| {
            let names = schema.fields().iter().map(|field| field.name().clone());
            names
                .filter(|name| *name != definition.properties.vector)
                .collect()
        });
        let mut fields = vec![Field::new("query_row", DataType::UInt64, false)];
        for name in &names {
            fields.push(schema.field_with_name(name)?.clone());
        }
        fields.push(Field::new("rank", DataType::UInt64, false));
        fields.push(Field::new("distance", DataType::Float64, false));
        let result = Arc::new(Schema::new(fields));
        DFSchema::try_from(Arc::clone(&result))?
            .check_names()
            .map_err(|error| {
                plan_datafusion_err!("{NAME}: {}: choose its columns", error.message())
            })?;

        let filter = |text: &String| {
            let qualified = DFSchema::try_from_qualified_schema(name.clone(), schema)?;
            let predicate = state
                .create_physical_expr(state.create_logical_expr(text, &qualified)?, &qualified)?;
            match predicate.data_type(schema)? {
                DataType::Boolean => Formula::new(&predicate, schema),
                other => plan_err!("{NAME} needs a condition as its filter, but {text} is {other}"),
            }
        };
        let column = |name: &String| Formula::new(&col(name, schema)?, schema);
        let handle = Self {
            index: Arc::clone(index),
            request: options::request(
                NAME,
                &options::with_metric(options.as_sql(), definition.metric),
                true,
            )?,
            filter: options.filter.as_ref().map(filter).transpose()?,
            columns: names.iter().map(column).collect::<Result<_>>()?,
            schema: result,
            settings: Settings::of(state.config_options())?,
        };
        handle.refresh().await.map(|()| handle)
    }

    /// The columns of a result: `query_row`, counted from 0; the index's; `rank`, from 1; and `distance`.
    pub fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    /// Takes in the changes that other contexts and processes have made to the index.
    ///
    /// # Errors
    /// If the index's files cannot be read.
    pub async fn refresh(&self) -> Result<()> {
        self.index.refresh().await?.contents().await.map(drop)
    }

    /// The matches of each row of a list array, in the order of queries and ranks. An invalid query has none.
    /// This blocks until they are found, and needs no runtime.
    ///
    /// # Errors
    /// If the queries are not vectors of the index's length.
    pub fn search(&self, queries: &dyn Array) -> Result<RecordBatch> {
        let search = self.request.search;
        check_type(NAME, queries.data_type(), search.metric)?;
        let snapshot = self.index.current();
        let contents = snapshot
            .loaded()
            .ok_or_else(|| internal_datafusion_err!("the index was not read"))?;
        let job = self.settings.job();
        let selection = contents.select(&job, self.filter.as_ref())?;
        let mut finder =
            IndexFinder::new(NAME, &job, contents, &selection, self.request, Vec::new());

        let rows = RecordBatchOptions::new().with_row_count(Some(queries.len()));
        let rows = RecordBatch::try_new_with_options(Arc::new(Schema::empty()), Vec::new(), &rows)?;
        let table = Table::from_iter([(rows, VectorColumn::try_new(queries, search.metric)?)]);
        let mut question = Question {
            table: &table,
            queries: &Queries::all(table.len(), 0..contents.table.len()),
            first: 0,
            k: search.k,
            radius: search.radius,
        };
        let mut batches = Vec::new();
        while question.first < table.len() {
            let lists = finder.find(&question)?.lists;
            let indices = &question.queries.indices[question.first..];
            let answers = Answers::new(indices, &lists, None, |list| lists.len_of(list));
            let gather = |span: Range<usize>| {
                let pairs = answers.pairs(span);
                let numbers: UInt64Array = pairs.queries.unary(u64::from);
                let mut columns: Vec<ArrayRef> = vec![Arc::new(numbers)];
                for column in &self.columns {
                    columns.push(column.take(&contents.table, &pairs.rows)?);
                }
                columns.extend([Arc::new(pairs.ranks) as ArrayRef, Arc::new(pairs.distances)]);
                Ok(RecordBatch::try_new(self.schema(), columns)?)
            };
            batches.extend(
                answers
                    .spans(GATHERED_ROWS)
                    .into_par_iter()
                    .map(gather)
                    .collect::<Result<Vec<_>>>()?,
            );
            question.first += lists.len();
        }
        Ok(concat_batches(&self.schema, &batches)?)
    }

    /// As [`Self::search`], for one query.
    ///
    /// # Errors
    /// If the query's length is not the index's.
    pub fn search_one(&self, query: &[f32]) -> Result<RecordBatch> {
        let item = Arc::new(Field::new_list_field(DataType::Float32, false));
        let values = Arc::new(Float32Array::from(query.to_vec()));
        self.search(&LargeListArray::try_new(
            item,
            OffsetBuffer::from_lengths([query.len()]),
            values,
            None,
        )?)
    }
}

impl SearchOptions {
    fn as_sql(&self) -> Options {
        let given = [
            (
                "k",
                self.k.map(|k| lit(i64::try_from(k).unwrap_or(i64::MAX))),
            ),
            ("radius", self.radius.map(lit)),
            ("recall", self.recall.map(lit)),
            ("algorithm", self.algorithm.as_ref().map(lit)),
            ("precision", self.precision.as_ref().map(lit)),
        ];
        let given = given
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)));
        given.fold(Options::new(NAME), |options, (name, value)| {
            options.with(name, value)
        })
    }
}
