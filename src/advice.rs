//! Remedies for the errors that files of an unexpected layout cause.

use datafusion::error::DataFusionError;

/// An error's message, with the usual causes and their remedies if it is about a file's layout.
pub fn explain(error: &DataFusionError) -> String {
    const RAGGED: &str = "The rows have different numbers of fields. Give CREATE EXTERNAL TABLE the file's layout: \
        OPTIONS (delimiter ';') for another delimiter, or OPTIONS (newlines_in_values true, schema_infer_max_rec 0) if values \
        hold line breaks, as the vectors that pandas saves from NumPy arrays do. Remove any title above the header.";
    const ARRAY: &str = "The file does not have one JSON object on each line. Save it so, \
        or, for an array of objects that is not indented, give CREATE EXTERNAL TABLE the option (newline_delimited false).";
    const MISTYPED: &str = "A column's type comes from the first rows. Give CREATE EXTERNAL TABLE the columns' types, \
        or OPTIONS (schema_infer_max_rec N) for more rows.";
    const ADVICE: [(&str, &str); 6] = [
        ("Encountered unequal lengths between records", RAGGED),
        ("Csv error: incorrect number of fields", RAGGED),
        ("Expected JSON record to be an object", ARRAY),
        ("Not valid JSON: EOF while parsing", ARRAY),
        ("Error while parsing value", MISTYPED),
        ("UTF-8 error while reading CSV", "Save the file as UTF-8."),
    ];
    // Some of these errors quote the whole file.
    const QUOTED_CHARS: usize = 300;
    let message = error.to_string();
    match ADVICE.iter().find(|(symptom, _)| message.contains(symptom)) {
        Some((_, advice)) => format!("{message:.QUOTED_CHARS$}\n{advice}"),
        None => message,
    }
}
