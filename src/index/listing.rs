//! `vector_indexes()`: the indexes in the session's catalogs.

use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, RecordBatch, StringArray, UInt64Array};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{
    MemTable, Session, TableFunction, TableFunctionArgs, TableFunctionImpl, TableProvider,
};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{Documentation, Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_cuda_kernels::index::Info;

use super::part::size;
use super::snapshot::{Contents, Snapshot};
use super::table::IndexTable;
use crate::neighbors::knn_join::SECTION;

const NAME: &str = "vector_indexes";

pub(super) fn register(builder: &mut SessionStateBuilder) {
    let function = TableFunction::new(NAME.to_owned(), Arc::new(Listing));
    let functions = builder.table_functions().get_or_insert_default();
    functions.insert(NAME.to_owned(), Arc::new(function));
}

pub(crate) fn documentation() -> Documentation {
    let description = "\
Lists the session's [indexes](indexes.md), one to a row.

| Column | Value |
|---|---|
| `catalog_name`, `schema_name`, `name` | the table |
| `location`, `vector`, `metric`, `algorithm` | as the index was built |
| `version` | 1 after the build, and one more after each change |
| `dimensions` | the length of the vectors; NULL if none is valid |
| `rows` | the rows that a query sees |
| `deleted_rows`, `invalid_rows` | the rows that segments hold but never match |
| `segments` | how many parts are searched |
| `stored_bytes` | the size of this version's files; NULL for an index in memory |
| `host_bytes`, `gpu_bytes` | the memory that it takes now |";
    Documentation::builder(SECTION, description, "vector_indexes()")
        .with_sql_example(
            "```sql\nSELECT name, rows, segments, gpu_bytes FROM vector_indexes();\n```",
        )
        .build()
}

#[derive(Debug)]
struct Listing;

impl TableFunctionImpl for Listing {
    fn call_with_args(&self, args: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        match args.exprs() {
            [] => Ok(Arc::new(Self)),
            _ => plan_err!("{NAME} takes no arguments"),
        }
    }
}

struct Entry {
    names: [String; 3],
    snapshot: Arc<Snapshot>,
    contents: Arc<Contents>,
}

#[async_trait]
impl TableProvider for Listing {
    fn schema(&self) -> SchemaRef {
        static SCHEMA: LazyLock<SchemaRef> =
            LazyLock::new(|| batch(&[]).expect("the columns are equally empty").schema());
        Arc::clone(&SCHEMA)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (catalogs, mut schemas, mut entries) = (session.catalog_list(), Vec::new(), Vec::new());
        for catalog_name in catalogs.catalog_names() {
            if let Some(catalog) = catalogs.catalog(&catalog_name) {
                let named =
                    |name: String| Some((catalog_name.clone(), catalog.schema(&name)?, name));
                schemas.extend(catalog.schema_names().into_iter().filter_map(named));
            }
        }
        for (catalog_name, schema, schema_name) in schemas {
            for name in schema.table_names() {
                let table = schema.table(&name).await?;
                if let Some(table) = table
                    .as_ref()
                    .and_then(|table| table.downcast_ref::<IndexTable>())
                {
                    let snapshot = table.index.snapshot().await?;
                    entries.push(Entry {
                        names: [catalog_name.clone(), schema_name.clone(), name],
                        contents: Arc::clone(snapshot.contents().await?),
                        snapshot,
                    });
                }
            }
        }
        entries.sort_by(|a, b| a.names.cmp(&b.names));
        let table = MemTable::try_new(self.schema(), vec![vec![batch(&entries)?]])?;
        table.scan(session, projection, &[], None).await
    }
}

impl Entry {
    fn infos(&self) -> impl Iterator<Item = Info> {
        self.contents
            .members
            .iter()
            .map(|member| member.part.segment.info())
    }

    fn sum(&self, figure: fn(Info) -> usize) -> Option<usize> {
        Some(self.infos().map(figure).sum())
    }

    fn rows(&self) -> usize {
        self.snapshot.segment_rows().iter().sum()
    }

    fn host_bytes(&self) -> Option<usize> {
        let rows: Result<usize> = self.contents.table.batches.iter().map(size).sum();
        Some(rows.ok()? + self.sum(|info| info.host_bytes)?)
    }
}

fn batch(entries: &[Entry]) -> Result<RecordBatch> {
    let text = |read: fn(&Entry) -> String| -> ArrayRef {
        Arc::new(StringArray::from_iter_values(entries.iter().map(read)))
    };
    let number = |read: fn(&Entry) -> Option<usize>| -> ArrayRef {
        Arc::new(UInt64Array::from_iter(
            entries.iter().map(|entry| read(entry).map(|n| n as u64)),
        ))
    };
    let columns = [
        ("catalog_name", text(|entry| entry.names[0].clone())),
        ("schema_name", text(|entry| entry.names[1].clone())),
        ("name", text(|entry| entry.names[2].clone())),
        (
            "location",
            text(|entry| entry.snapshot.definition.location.clone()),
        ),
        (
            "vector",
            text(|entry| entry.snapshot.definition.properties.vector.clone()),
        ),
        (
            "metric",
            text(|entry| entry.snapshot.definition.metric.to_string()),
        ),
        (
            "algorithm",
            text(|entry| entry.snapshot.definition.algorithm.name().to_owned()),
        ),
        (
            "version",
            number(|entry| Some(entry.snapshot.version as usize)),
        ),
        (
            "dimensions",
            number(|entry| entry.infos().find_map(|info| info.dim)),
        ),
        ("rows", number(|entry| Some(entry.rows()))),
        (
            "deleted_rows",
            number(|entry| Some(entry.contents.table.len() - entry.rows())),
        ),
        (
            "invalid_rows",
            number(|entry| entry.sum(|info| info.invalid_rows)),
        ),
        (
            "segments",
            number(|entry| Some(entry.contents.members.len())),
        ),
        (
            "stored_bytes",
            number(|entry| {
                Some(
                    entry
                        .snapshot
                        .manifest
                        .as_ref()?
                        .files()
                        .map(|file| file.bytes as usize)
                        .sum(),
                )
            }),
        ),
        ("host_bytes", number(Entry::host_bytes)),
        (
            "gpu_bytes",
            number(|entry| entry.sum(|info| info.device_bytes)),
        ),
    ];
    Ok(RecordBatch::try_from_iter_with_nullable(
        columns.map(|(name, column)| (name, column, true)),
    )?)
}
