//! `STORED AS NPY` and `STORED AS FVECS`: the files of NumPy and of the search benchmarks, as `(id, vector)`.

mod layout;
mod npy;
mod vecs;

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider, TableProviderFactory};
use datafusion::common::{exec_datafusion_err, plan_datafusion_err, plan_err, project_schema};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::{CreateExternalTable, Expr, TableType};
use datafusion::object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::{StreamExt, TryStreamExt, stream};

use layout::Layout;

/// A header is read from this many bytes. NumPy's own limit is 10,000.
const HEADER_BYTES: u64 = 16 << 10;
/// A batch is no larger, unless one row is.
const BATCH_BYTES: usize = 32 << 20;

pub(crate) fn register(builder: &mut SessionStateBuilder) {
    let factories = builder.table_factories().get_or_insert_default();
    factories.insert("NPY".to_owned(), Arc::new(Format::Npy));
    for kind in &vecs::KINDS {
        factories.insert(kind.extension.to_uppercase(), Arc::new(Format::Vecs(kind)));
    }
}

#[derive(Debug, Clone, Copy)]
enum Format {
    Npy,
    /// The kind of a file whose extension names none.
    Vecs(&'static vecs::Kind),
}

impl Format {
    fn takes(self, file: &ObjectMeta) -> bool {
        let extension = file.location.extension().unwrap_or_default();
        match self {
            Self::Npy => extension.eq_ignore_ascii_case("npy"),
            Self::Vecs(_) => vecs::Kind::of(extension).is_some(),
        }
    }

    /// The error is what is wrong with the file.
    fn layout(self, file: &ObjectMeta, head: &[u8]) -> Result<Layout, String> {
        match self {
            Self::Npy => npy::layout(head, file.size),
            Self::Vecs(kind) => (file.location.extension().and_then(vecs::Kind::of))
                .unwrap_or(kind)
                .layout(head, file.size),
        }
    }
}

#[async_trait]
impl TableProviderFactory for Format {
    async fn create(
        &self,
        session: &dyn Session,
        statement: &CreateExternalTable,
    ) -> Result<Arc<dyn TableProvider>> {
        let has_options = statement
            .options
            .keys()
            .any(|key| key.starts_with("format."));
        if has_options
            || !statement.schema.fields().is_empty()
            || !statement.table_partition_cols.is_empty()
        {
            return plan_err!(
                "{} gives the columns id and vector, and takes no list of columns, partitions or options",
                statement.file_type
            );
        }
        let urls = statement
            .locations
            .iter()
            .map(ListingTableUrl::parse)
            .collect::<Result<Vec<_>>>()?;
        let files = files(session, *self, &urls).await?;
        let first = files.first().ok_or_else(|| {
            plan_datafusion_err!(
                "there is no {} file with vectors at '{}'",
                statement.file_type,
                statement.locations.join("', '")
            )
        })?;
        let id = Field::new("id", DataType::Int64, false);
        let table = VectorFiles {
            format: *self,
            schema: Arc::new(Schema::new(vec![
                id,
                Field::new("vector", first.layout.data_type(), false),
            ])),
            urls,
        };
        table.check(&files)?;
        Ok(Arc::new(table))
    }
}

#[derive(Debug)]
struct VectorFiles {
    format: Format,
    urls: Vec<ListingTableUrl>,
    schema: SchemaRef,
}

#[derive(Debug)]
struct File {
    store: Arc<dyn ObjectStore>,
    meta: ObjectMeta,
    layout: Layout,
}

/// The files at each location in turn, those of a folder in the order of their names.
async fn files(
    session: &dyn Session,
    format: Format,
    urls: &[ListingTableUrl],
) -> Result<Vec<Arc<File>>> {
    let mut files = Vec::new();
    for url in urls {
        let store = session.runtime_env().object_store(url)?;
        let mut found: Vec<ObjectMeta> = match url.is_collection() {
            true => store.list(Some(url.prefix())).try_collect().await?,
            false => vec![store.head(url.prefix()).await?],
        };
        found.retain(|file| {
            !url.is_collection() || (format.takes(file) && url.contains(&file.location, true))
        });
        found.sort_by(|a, b| a.location.cmp(&b.location));
        for meta in found {
            let head = match meta.size {
                0 => Default::default(),
                size => {
                    store
                        .get_range(&meta.location, 0..size.min(HEADER_BYTES))
                        .await?
                }
            };
            let layout = format.layout(&meta, &head).map_err(fault(&meta))?;
            files.push(Arc::new(File {
                store: Arc::clone(&store),
                meta,
                layout,
            }));
        }
    }
    Ok(files)
}

fn fault(file: &ObjectMeta) -> impl Fn(String) -> DataFusionError {
    move |fault| exec_datafusion_err!("the vector file {} {fault}", file.location)
}

impl VectorFiles {
    fn check(&self, files: &[Arc<File>]) -> Result<()> {
        let wanted = self.schema.field(1).data_type();
        match files.iter().find(|file| file.layout.data_type() != *wanted) {
            Some(file) => Err(fault(&file.meta)(format!(
                "holds {}, but the table has {wanted}",
                file.layout.data_type()
            ))),
            None => Ok(()),
        }
    }
}

#[async_trait]
impl TableProvider for VectorFiles {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    /// The headers are read again, since a file may have been saved anew.
    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let files = files(session, self.format, &self.urls).await?;
        self.check(&files)?;
        let (mut pieces, mut first_id) = (Vec::new(), 0);
        for file in files {
            let len = (BATCH_BYTES / file.layout.row_bytes())
                .clamp(1, session.config().batch_size().max(1024));
            let rows = file
                .layout
                .rows
                .min(limit.unwrap_or(usize::MAX).saturating_sub(first_id));
            pieces.extend((0..rows).step_by(len).map(|first| Piece {
                file: Arc::clone(&file),
                rows: first..rows.min(first + len),
                first_id: first_id + first,
            }));
            first_id += rows;
        }
        // Each partition has a run of the rows, so that the partitions in turn give them in order.
        let schema = project_schema(&self.schema, projection)?;
        let run = pieces
            .len()
            .div_ceil(session.config().target_partitions())
            .max(1);
        let partition = |index: usize| -> Arc<dyn PartitionStream> {
            let pieces = pieces.iter().skip(index * run).take(run).cloned().collect();
            Arc::new(Partition {
                schema: Arc::clone(&schema),
                pieces,
            })
        };
        let partitions = (0..pieces.len().div_ceil(run).max(1))
            .map(partition)
            .collect();
        Ok(Arc::new(StreamingTableExec::try_new(
            Arc::clone(&schema),
            partitions,
            None,
            [],
            false,
            None,
        )?))
    }
}

#[derive(Debug, Clone)]
struct Piece {
    file: Arc<File>,
    rows: std::ops::Range<usize>,
    first_id: usize,
}

impl Piece {
    async fn read(self, schema: SchemaRef) -> Result<RecordBatch> {
        let (
            File {
                store,
                meta,
                layout,
            },
            len,
        ) = (&*self.file, self.rows.len());
        let mut columns: Vec<ArrayRef> = Vec::new();
        for field in schema.fields() {
            columns.push(match field.data_type() {
                DataType::Int64 => Arc::new(Int64Array::from_iter_values(
                    (self.first_id as i64..).take(len),
                )),
                _ => {
                    let parts = store
                        .get_ranges(&meta.location, &layout.ranges(&self.rows))
                        .await?;
                    layout
                        .vectors(&self.rows, parts.into_iter().map(Into::into).collect())
                        .map_err(fault(meta))?
                }
            });
        }
        let options = RecordBatchOptions::new().with_row_count(Some(len));
        Ok(RecordBatch::try_new_with_options(
            schema, columns, &options,
        )?)
    }
}

#[derive(Debug)]
struct Partition {
    schema: SchemaRef,
    pieces: Vec<Piece>,
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let schema = Arc::clone(&self.schema);
        let batches =
            stream::iter(self.pieces.clone()).then(move |piece| piece.read(Arc::clone(&schema)));
        Box::pin(RecordBatchStreamAdapter::new(
            Arc::clone(&self.schema),
            batches,
        ))
    }
}
