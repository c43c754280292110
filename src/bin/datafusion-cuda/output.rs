//! Turns results into text.

use std::io::{self, Write};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, StringArray};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::arrow::util::pretty::pretty_format_batches_with_options;
use datafusion::arrow::{csv, json};
use datafusion::error::{DataFusionError, Result};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Tsv,
    Json,
    NdJson,
    /// No rows; one line for each statement, with its row count, a tab, and its seconds
    Timing,
}

/// Arrow's own spelling of values, with NULL told apart from empty text.
const VALUES: FormatOptions<'static> = FormatOptions::new().with_null("NULL");

pub fn report(error: &DataFusionError) {
    // If standard error is closed, nowhere is left to complain to.
    let _ = writeln!(
        io::stderr(),
        "Error: {}",
        datafusion_cuda::files::explain(error)
    );
}

/// Whether the reader of the output, such as `head`, has left with all that it wanted.
pub fn is_closed_pipe(error: &DataFusionError) -> bool {
    matches!(error, DataFusionError::IoError(error) if error.kind() == io::ErrorKind::BrokenPipe)
}

/// Formats one statement's result. All formats but the table give their text batch by batch.
pub struct Printer {
    schema: SchemaRef,
    rows: usize,
    writer: Writer,
}

enum Writer {
    /// A table's column widths depend on all of its rows.
    Table {
        shown: Vec<RecordBatch>,
        max_rows: usize,
    },
    Delimited(u8),
    Json(json::ArrayWriter<Vec<u8>>),
    NdJson(json::LineDelimitedWriter<Vec<u8>>),
    /// Holds the batches, so that the time is that of a caller who collects them.
    Timing(Vec<RecordBatch>),
}

impl Printer {
    pub fn new(format: Format, schema: SchemaRef, max_rows: Option<usize>) -> Self {
        let json = json::WriterBuilder::new().with_explicit_nulls(true);
        let writer = match format {
            Format::Table => Writer::Table {
                shown: vec![RecordBatch::new_empty(Arc::clone(&schema))],
                max_rows: max_rows.unwrap_or(usize::MAX),
            },
            Format::Csv => Writer::Delimited(b','),
            Format::Tsv => Writer::Delimited(b'\t'),
            Format::Json => Writer::Json(json.build(Vec::new())),
            Format::NdJson => Writer::NdJson(json.build(Vec::new())),
            Format::Timing => Writer::Timing(Vec::new()),
        };
        Self {
            schema,
            rows: 0,
            writer,
        }
    }

    /// Takes the next batch, and returns the text that is ready.
    pub fn push(&mut self, batch: RecordBatch) -> Result<Vec<u8>> {
        if batch.num_rows() == 0 {
            return Ok(Vec::new());
        }
        let earlier_rows = self.rows;
        self.rows += batch.num_rows();
        match &mut self.writer {
            Writer::Table { shown, max_rows } => {
                if earlier_rows < *max_rows {
                    shown.push(batch.slice(0, batch.num_rows().min(*max_rows - earlier_rows)));
                }
                Ok(Vec::new())
            }
            Writer::Delimited(delimiter) => delimited(&batch, *delimiter, earlier_rows == 0),
            Writer::Json(writer) => {
                writer.write(&batch)?;
                Ok(mem::take(writer.get_mut()))
            }
            Writer::NdJson(writer) => {
                writer.write(&batch)?;
                Ok(mem::take(writer.get_mut()))
            }
            Writer::Timing(batches) => {
                batches.push(batch);
                Ok(Vec::new())
            }
        }
    }

    /// The closing remark for a person to read, unless the format itself says as much.
    pub fn summary(&self, elapsed: Duration) -> Option<String> {
        let seconds = elapsed.as_secs_f64();
        match (&self.writer, self.rows) {
            (Writer::Timing(_), _) => None,
            _ if self.schema.fields().is_empty() => Some(format!("Done in {seconds:.3} s")),
            (_, 1) => Some(format!("1 row in {seconds:.3} s")),
            (_, rows) => Some(format!("{rows} rows in {seconds:.3} s")),
        }
    }

    /// Returns the rest of the text.
    pub fn finish(self, elapsed: Duration) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        match self.writer {
            Writer::Timing(_) => writeln!(text, "{}\t{:.6}", self.rows, elapsed.as_secs_f64())?,
            _ if self.schema.fields().is_empty() && self.rows == 0 => {}
            Writer::Table { shown, max_rows } => {
                writeln!(
                    text,
                    "{}",
                    pretty_format_batches_with_options(&shown, &VALUES)?
                )?;
                if self.rows > max_rows {
                    writeln!(
                        text,
                        "({} more not shown; see --maxrows)",
                        self.rows - max_rows
                    )?;
                }
            }
            Writer::Delimited(delimiter) if self.rows == 0 => {
                text = delimited(&RecordBatch::new_empty(self.schema), delimiter, true)?;
            }
            Writer::Json(mut writer) => {
                writer.finish()?;
                text = writer.into_inner();
                text.push(b'\n');
            }
            Writer::Delimited(_) | Writer::NdJson(_) => {}
        }
        Ok(text)
    }
}

fn delimited(batch: &RecordBatch, delimiter: u8, header: bool) -> Result<Vec<u8>> {
    let mut columns = Vec::new();
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        columns.push((field.name(), flatten(column)?));
    }
    let mut text = Vec::new();
    csv::WriterBuilder::new()
        .with_delimiter(delimiter)
        .with_header(header)
        .build(&mut text)
        .write(&RecordBatch::try_from_iter(columns)?)?;
    Ok(text)
}

/// Spells lists and structs as text, as Arrow's CSV writer refuses them.
fn flatten(column: &ArrayRef) -> Result<ArrayRef> {
    if !column.data_type().is_nested() {
        return Ok(Arc::clone(column));
    }
    let formatter = ArrayFormatter::try_new(column, &VALUES)?;
    let text: StringArray = (0..column.len())
        .map(|row| {
            column
                .is_valid(row)
                .then(|| formatter.value(row).to_string())
        })
        .collect();
    Ok(Arc::new(text))
}
