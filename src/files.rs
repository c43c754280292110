//! CSV and JSON as other tools save them, for the shell and for Python.
//!
//! DataFusion takes a column's type from the first 1,000 rows. If those are empty, it reads the
//! rest of a CSV column as NULL; if they are whole numbers, it cuts the fractions off a JSON one.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{DynamicFileCatalog, Session, TableProvider, UrlTableFactory};
use datafusion::common::{GetExt, Statistics};
use datafusion::datasource::dynamic_file::DynamicListTableFactory;
use datafusion::datasource::file_format::csv::CsvFormatFactory;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::datasource::file_format::json::JsonFormatFactory;
use datafusion::datasource::file_format::{FileFormat, FileFormatFactory};
use datafusion::datasource::physical_plan::{FileScanConfig, FileSinkConfig, FileSource};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::object_store::{ObjectMeta, ObjectStore};
use datafusion::physical_expr::LexRequirement;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{SessionConfig, SessionContext};

pub use crate::advice::explain;

const SAMPLE: &str = "format.schema_infer_max_rec";

/// A session as the shell and Python have it: with the extension, paths in `FROM` and [`add_text_formats`].
/// `memory_limit` caps the host memory of DataFusion's operators.
pub fn open_session(config: SessionConfig, memory_limit: Option<usize>) -> Result<SessionContext> {
    let mut runtime = RuntimeEnvBuilder::new();
    if let Some(limit) = memory_limit {
        runtime = runtime.with_memory_limit(limit, 1.0);
    }
    let mut context = enable_paths(SessionContext::new_with_config_rt(
        config,
        runtime.build_arc()?,
    ));
    crate::register(&mut context)?;
    add_text_formats(&context)?;
    Ok(context)
}

/// As [`SessionContext::enable_url_table`], by which a path in `FROM` reads a file.
fn enable_paths(context: SessionContext) -> SessionContext {
    let paths = Arc::new(Paths(DynamicListTableFactory::default()));
    let catalogs =
        DynamicFileCatalog::new(Arc::clone(context.state().catalog_list()), paths.clone());
    context.register_catalog_list(Arc::new(catalogs));
    paths.0.session_store().with_state(context.state_weak_ref());
    context
}

/// DataFusion looks for a file with the name of each table function, which takes longer than a search.
#[derive(Debug)]
struct Paths(DynamicListTableFactory);

#[async_trait]
impl UrlTableFactory for Paths {
    async fn try_new(&self, url: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        match url {
            "ann_search" | "knn_join" => Ok(None),
            _ => self.0.try_new(url).await,
        }
    }
}

/// Adds the extensions `.tsv`, `.jsonl` and `.ndjson`, and has the types of a text file inferred from
/// all of its rows where a sample could lose values. The option `schema_infer_max_rec` overrules that.
pub fn add_text_formats(context: &SessionContext) -> Result<()> {
    let state = context.state_ref();
    ["csv", "tsv", "json", "jsonl", "ndjson"]
        .into_iter()
        .try_for_each(|extension| {
            state
                .write()
                .register_file_format(Arc::new(Text(extension)), true)
        })
}

/// The format of the files with one extension.
#[derive(Debug)]
struct Text(&'static str);

impl Text {
    fn is_json(&self) -> bool {
        self.0.contains("json")
    }

    fn stock(&self) -> Box<dyn FileFormatFactory> {
        match self.is_json() {
            true => Box::new(JsonFormatFactory::new()),
            false => Box::new(CsvFormatFactory::new()),
        }
    }
}

impl GetExt for Text {
    fn get_ext(&self) -> String {
        self.0.to_owned()
    }
}

impl FileFormatFactory for Text {
    fn create(
        &self,
        state: &dyn Session,
        options: &HashMap<String, String>,
    ) -> Result<Arc<dyn FileFormat>> {
        let mut options = options.clone();
        if self.0 == "tsv" {
            let delimiter = options.entry("format.delimiter".to_owned());
            delimiter.or_insert_with(|| "\t".to_owned());
        }
        let sampled = self.stock().create(state, &options)?;
        if options
            .insert(SAMPLE.to_owned(), usize::MAX.to_string())
            .is_some()
        {
            return Ok(sampled);
        }
        let whole = self.stock().create(state, &options)?;
        Ok(match self.is_json() {
            true => whole,
            false => Arc::new(Csv { sampled, whole }),
        })
    }

    fn default(&self) -> Arc<dyn FileFormat> {
        self.stock().default()
    }
}

/// DataFusion's CSV, whose types are inferred again from every row if the sample has an empty column.
#[derive(Debug)]
struct Csv {
    sampled: Arc<dyn FileFormat>,
    whole: Arc<dyn FileFormat>,
}

#[async_trait]
impl FileFormat for Csv {
    async fn infer_schema(
        &self,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        objects: &[ObjectMeta],
    ) -> Result<SchemaRef> {
        let schema = self.sampled.infer_schema(state, store, objects).await?;
        match schema
            .fields()
            .iter()
            .any(|field| field.data_type().is_null())
        {
            true => self.whole.infer_schema(state, store, objects).await,
            false => Ok(schema),
        }
    }

    fn get_ext(&self) -> String {
        self.sampled.get_ext()
    }

    fn get_ext_with_compression(&self, compression: &FileCompressionType) -> Result<String> {
        self.sampled.get_ext_with_compression(compression)
    }

    fn compression_type(&self) -> Option<FileCompressionType> {
        self.sampled.compression_type()
    }

    async fn infer_stats(
        &self,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        schema: SchemaRef,
        object: &ObjectMeta,
    ) -> Result<Statistics> {
        self.sampled.infer_stats(state, store, schema, object).await
    }

    async fn create_physical_plan(
        &self,
        state: &dyn Session,
        scan: FileScanConfig,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.sampled.create_physical_plan(state, scan).await
    }

    async fn create_writer_physical_plan(
        &self,
        input: Arc<dyn ExecutionPlan>,
        state: &dyn Session,
        sink: FileSinkConfig,
        order: Option<LexRequirement>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.sampled
            .create_writer_physical_plan(input, state, sink, order)
            .await
    }

    fn file_source(&self, schema: TableSchema) -> Arc<dyn FileSource> {
        self.sampled.file_source(schema)
    }
}
