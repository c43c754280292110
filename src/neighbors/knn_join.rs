//! The table function `knn_join`.

use std::collections::HashSet;

use datafusion::common::{Column, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{DocSection, Documentation, Expr, LogicalPlan};

use super::exec::Function;
use super::operation::{KnnJoin, Origin, Side};
use super::options::with_metric;
use crate::index::metric_of;
use crate::planner::{Call, Options, TableFunction};

pub(super) const NAME: &str = "knn_join";

pub(crate) const SECTION: DocSection = DocSection {
    include: true,
    label: "Neighbours",
    description: Some(
        "[Nearest neighbours](neighbors.md) has the rules, and the plain SQL that becomes a search.",
    ),
};

pub(crate) fn documentation() -> Documentation {
    let description = "Pairs each row of `queries` with its nearest rows of `base`. The result has the queries' \
        columns as `query_<name>`, the base's as `match_<name>`, `rank` from 1, and `distance`.";
    let syntax = "knn_join(queries, query_vec, base, base_vec [, option => value ...])";
    Documentation::builder(SECTION, description, syntax)
        .with_argument("queries, base", "a table, view or CTE by name, a file's path, or a subquery in parentheses.")
        .with_argument("query_vec, base_vec", "the vector column of each, or an expression that gives one.")
        .with_argument("k", "the most matches for a query. The default is 10, or no limit if `radius` is given.")
        .with_argument("radius", "the greatest distance of a match, inclusive.")
        .with_argument("metric, p", "the name of a distance function, less `_distance`, and the order of `minkowski`. The default is the index's, or else `l2`.")
        .with_argument("id", "the base column that breaks ties: the smaller comes first.")
        .with_argument("partition_by", "columns of both relations, in square brackets, that must be equal in a match.")
        .with_argument("keep_unmatched", "if true, a query with no match gives one row, with NULL for the rest.")
        .with_argument("rank_column, distance_column", "other names for these two columns.")
        .with_argument("recall", "the share of true neighbours wanted, above 0 and at most 1. The default is 1, which is exact, or 0.95 if an approximate algorithm is named.")
        .with_argument("algorithm", "`auto`, `exact`, `ivf` or `cagra`.")
        .with_argument("precision", "`auto`, `fp16` or `fp32`: the arithmetic that finds candidates. It never changes an exact answer.")
        .with_sql_example("```sql\nSELECT query_id, match_id, distance FROM knn_join(questions, v, docs, v, k => 5, metric => 'cosine');\n```")
        .build()
}

#[derive(Debug)]
pub(crate) struct KnnJoinFunction;

impl TableFunction for KnnJoinFunction {
    fn name(&self) -> &'static str {
        NAME
    }

    fn parameters(&self) -> &'static [&'static str] {
        &["queries", "query_vec", "base", "base_vec"]
    }

    fn options(&self) -> &'static [&'static str] {
        &[
            "k",
            "radius",
            "metric",
            "p",
            "id",
            "partition_by",
            "keep_unmatched",
            "rank_column",
            "distance_column",
            "recall",
            "algorithm",
            "precision",
        ]
    }

    fn plan(&self, call: &mut Call<'_>) -> Result<LogicalPlan> {
        let (queries, base) = (call.relation("queries")?, call.relation("base")?);
        let keys = call.columns("partition_by", [&queries, &base])?;
        let queries = prefixed("query", call.column("query_vec", &queries)?, queries);
        let base = prefixed("match", call.column("base_vec", &base)?, base);
        let (join, options) = join(Function::KnnJoin, call, queries, base)?;
        KnnJoin { keys, ..join }.plan(options)
    }
}

/// Takes the arguments that are left of a call, which both functions have.
pub(super) fn join(
    function: Function,
    call: &mut Call<'_>,
    queries: Side,
    base: Side,
) -> Result<(KnnJoin, Options)> {
    let ids = call.columns("id", [&base.plan])?;
    let join = KnnJoin {
        keys: Vec::new(),
        ties: ids.into_iter().map(|[id]| id.sort(true, false)).collect(),
        origin: match function {
            Function::KnnJoin => Origin::KnnJoin,
            Function::AnnSearch => Origin::AnnSearch { is_left: false },
        },
        condition: None,
        radius_column: None,
        rank: call.name("rank_column")?.unwrap_or_else(|| "rank".into()),
        distance: (call.name("distance_column")?).unwrap_or_else(|| "distance".into()),
        queries,
        base,
    };
    check_names(function.name(), &join)?;
    let options = match metric_of(&join.base.plan, &join.base.vector) {
        Some(metric) => with_metric(call.options()?, metric),
        None => call.options()?,
    };
    Ok((join, options))
}

fn prefixed(prefix: &str, vector: Expr, plan: LogicalPlan) -> Side {
    let rename = |column: Column| {
        let name = format!("{prefix}_{}", column.name);
        Expr::Column(column).alias(name)
    };
    Side {
        columns: plan.schema().columns().into_iter().map(rename).collect(),
        vector,
        plan,
    }
}

fn check_names(function: &str, join: &KnnJoin) -> Result<()> {
    let mut names = HashSet::new();
    for column in join.queries.columns.iter().chain(&join.base.columns) {
        let (_, name) = column.qualified_name();
        if !names.insert(name.clone()) {
            return plan_err!(
                "{function} would have two columns '{name}': rename one in a subquery"
            );
        }
    }
    for (name, option) in [
        (&join.rank, "rank_column"),
        (&join.distance, "distance_column"),
    ] {
        if !names.insert(name.clone()) {
            return plan_err!(
                "{function} would have two columns '{name}': give {option} another name"
            );
        }
    }
    Ok(())
}
