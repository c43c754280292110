//! The table functions `knn_graph` and `near_duplicates`.

use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::{DocSection, Documentation, LogicalPlan};

use super::operation::GraphOperation;
use crate::index::metric_of;
use crate::neighbors::options::with_metric;
use crate::planner::{Call, TableFunction};

const SECTION: DocSection = DocSection {
    include: true,
    label: "Graphs",
    description: Some("[Neighbour graphs](graphs.md) has the rules, and how each graph is built."),
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Function {
    KnnGraph,
    NearDuplicates,
}

impl Function {
    pub fn documentation(self) -> Documentation {
        let (description, syntax, example) = match self {
            Self::KnnGraph => (
                "Joins each row of `rel` to its nearest other rows. The result has the two rows' ids as `src` and `dst`, \
                 `rank` from 1, and `distance`.",
                "knn_graph(rel, vec, id [, option => value ...])",
                "```sql\nSELECT src, dst, distance FROM knn_graph(docs, v, id, k => 15, metric => 'cosine');\n```",
            ),
            Self::NearDuplicates => (
                "Groups the rows of `rel` that are linked by a chain of distances within the radius. Each row gives its `id`, \
                 the smallest id of its group as `cluster_id`, and `cluster_size`.",
                "near_duplicates(rel, vec, id, radius => r [, option => value ...])",
                "```sql\nSELECT id FROM near_duplicates(docs, v, id, radius => 0.05, metric => 'cosine') WHERE id = cluster_id;\n```",
            ),
        };
        let builder = Documentation::builder(SECTION, description, syntax)
            .with_argument(
                "rel",
                "a table, view or CTE by name, a file's path, or a subquery in parentheses.",
            )
            .with_argument("vec", "the vector column, or an expression that gives one.")
            .with_argument(
                "id",
                "a column, or an expression, that is different in every row and never NULL.",
            )
            .with_argument(
                "radius",
                "the greatest distance of two rows that are joined, inclusive.",
            )
            .with_argument("metric, p, precision", "as for `knn_join`.")
            .with_argument(
                "partition_by",
                "columns, in square brackets, that must be equal in two rows that are joined.",
            )
            .with_sql_example(example);
        match self {
            Self::NearDuplicates => builder,
            Self::KnnGraph => builder
                .with_argument("k", "the most neighbours of a row. The default is 10, or no limit if `radius` is given.")
                .with_argument("include_self", "if true, each row is its own neighbour at rank 1, which counts in `k`.")
                .with_argument("recall", "the share of true neighbours wanted, above 0 and at most 1. The default is 1, or 0.95 for `ivf` and `nn_descent`.")
                .with_argument("algorithm", "`auto`, `exact`, `ivf` or `nn_descent`.")
                .with_argument("rank_column, distance_column", "other names for these two columns."),
        }
        .build()
    }
}

impl TableFunction for Function {
    fn name(&self) -> &'static str {
        match self {
            Self::KnnGraph => "knn_graph",
            Self::NearDuplicates => "near_duplicates",
        }
    }

    fn parameters(&self) -> &'static [&'static str] {
        &["rel", "vec", "id"]
    }

    fn options(&self) -> &'static [&'static str] {
        match self {
            Self::KnnGraph => &[
                "k",
                "radius",
                "metric",
                "p",
                "include_self",
                "partition_by",
                "rank_column",
                "distance_column",
                "recall",
                "algorithm",
                "precision",
            ],
            Self::NearDuplicates => &["radius", "metric", "p", "partition_by", "precision"],
        }
    }

    fn plan(&self, call: &mut Call<'_>) -> Result<LogicalPlan> {
        let relation = call.relation("rel")?;
        let mut columns = call.columns("partition_by", [&relation])?.concat();
        let (id, vector) = (
            call.column("id", &relation)?,
            call.column("vec", &relation)?,
        );
        let own_metric = metric_of(&relation, &vector);
        columns.extend([id, vector]);
        let names = match self {
            Self::NearDuplicates => ["id", "cluster_id", "cluster_size"]
                .map(String::from)
                .into(),
            Self::KnnGraph => {
                let mut names = vec!["src".to_owned(), "dst".to_owned()];
                for (default, option) in [("rank", "rank_column"), ("distance", "distance_column")]
                {
                    let name = call.name(option)?.unwrap_or_else(|| default.into());
                    if names.contains(&name) {
                        return plan_err!(
                            "knn_graph would have two columns '{name}': give {option} another name"
                        );
                    }
                    names.push(name);
                }
                names
            }
        };
        let options = own_metric.into_iter().fold(call.options()?, with_metric);
        GraphOperation {
            function: *self,
            names,
        }
        .plan(relation, columns, options)
    }
}
