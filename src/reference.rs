//! The SQL reference, written from the documentation that the functions and settings carry.

use std::collections::BTreeMap;

use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::Documentation;

use crate::SessionStateBuilderExt;
use crate::config::{SETTINGS, Settings};

/// DataFusion has no place for the documentation of table functions, so it is listed here.
fn table_functions() -> Vec<Documentation> {
    vec![
        crate::status::documentation(),
        crate::planner::catalog::documentation(),
        crate::distance::pairwise::documentation(),
        crate::neighbors::knn_join::documentation(),
        crate::neighbors::ann_search::documentation(),
        crate::index::listing::documentation(),
        crate::graph::functions::Function::KnnGraph.documentation(),
        crate::graph::functions::Function::NearDuplicates.documentation(),
    ]
}

/// Every function and setting of the extension, as Markdown.
pub fn sql_reference() -> String {
    let sections = functions_by_section();
    let mut blocks = vec![
        "# SQL reference".to_owned(),
        "Generated from the code by `datafusion-cuda --reference > docs/sql-reference.md`."
            .to_owned(),
        contents(&sections),
    ];
    for (label, functions) in &sections {
        blocks.push(format!("## {label}"));
        let introduction = functions
            .values()
            .find_map(|doc| doc.doc_section.description);
        blocks.extend(introduction.map(str::to_owned));
        for (name, doc) in functions {
            blocks.extend(function(name, doc));
        }
    }
    blocks.extend(["## Settings".to_owned(), settings()]);
    blocks.join("\n\n") + "\n"
}

type Sections = BTreeMap<&'static str, BTreeMap<String, Documentation>>;

fn functions_by_section() -> Sections {
    // Without the default features, a session holds only what the extension adds.
    let state = SessionStateBuilder::new().with_cuda().build();
    let scalars = state.scalar_functions().values();
    let aggregates = state.aggregate_functions().values();
    let tables = table_functions();
    let all = scalars
        .map(|udf| (udf.name(), udf.documentation()))
        .chain(aggregates.map(|udaf| (udaf.name(), udaf.documentation())))
        .chain(
            tables
                .iter()
                .map(|doc| (called(&doc.syntax_example), Some(doc))),
        );

    let mut sections = Sections::new();
    for (name, doc) in all {
        if let Some(doc) = doc.filter(|doc| doc.doc_section.include) {
            let section = sections.entry(doc.doc_section.label).or_default();
            section.insert(name.to_owned(), doc.clone());
        }
    }
    sections
}

/// The name in a call such as `f(x)`.
fn called(syntax: &str) -> &str {
    syntax.split_once('(').map_or(syntax, |(name, _)| name)
}

fn contents(sections: &Sections) -> String {
    let mut table = "| Topic | Functions |\n|---|---|".to_owned();
    for (label, functions) in sections {
        let links: Vec<_> = functions
            .keys()
            .map(|name| format!("[`{name}`](#{name})"))
            .collect();
        table += &format!("\n| {label} | {} |", links.join(", "));
    }
    table
}

fn function(name: &str, doc: &Documentation) -> Vec<String> {
    let mut forms = vec![doc.syntax_example.as_str()];
    forms.extend(doc.alternative_syntax.iter().flatten().map(String::as_str));
    let mut blocks = vec![
        format!("### `{name}`"),
        format!("```sql\n{}\n```", forms.join("\n")),
        doc.description.trim().to_owned(),
    ];
    if let Some(arguments) = &doc.arguments {
        let item = |(name, meaning): &(String, String)| format!("- `{name}`: {meaning}");
        blocks.push(arguments.iter().map(item).collect::<Vec<_>>().join("\n"));
    }
    blocks.extend(
        doc.sql_example
            .iter()
            .map(|example| example.trim().to_owned()),
    );
    blocks
}

fn settings() -> String {
    let defaults = Settings::built_in();
    let mut table =
        "| Setting | Values | Default | Environment variable | Meaning |\n|---|---|---|---|---|"
            .to_owned();
    for setting in SETTINGS {
        table += &format!(
            "\n| `{}` | {} | `{}` | `{}` | {} |",
            setting.key(),
            setting.allowed,
            (setting.read)(&defaults),
            setting.variable(),
            setting.description
        );
    }
    table
}
