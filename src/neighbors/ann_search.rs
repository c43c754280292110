//! The table function `ann_search`, which is a join with one query.

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::error::Result;
use datafusion::logical_expr::{
    Documentation, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder,
};
use datafusion_cuda_kernels::distance::Metric;

use super::exec::Function;
use super::knn_join::{SECTION, join};
use super::operation::Side;
use crate::planner::{Call, TableFunction};

pub(crate) fn documentation() -> Documentation {
    let description = "Returns the rows of `rel` that are nearest to one query, with `rank` from 1 and `distance`. \
        It is fastest over an [index](indexes.md), and works on any relation.";
    let syntax = "ann_search(rel, vec, query [, option => value ...])";
    Documentation::builder(SECTION, description, syntax)
        .with_argument("rel", "an index, table, view or CTE by name, a file's path, or a subquery in parentheses, whose filter applies before the search.")
        .with_argument("vec", "its vector column, or an expression that gives one.")
        .with_argument("query", "a vector: a constant, a parameter, a scalar subquery or, after `LATERAL`, an outer column.")
        .with_argument("recall", "the share of true neighbours wanted, above 0 and at most 1. The default is 0.95.")
        .with_argument("k, radius, metric, p, id, rank_column, distance_column, algorithm, precision", "as for [`knn_join`](#knn_join).")
        .with_sql_example("```sql\nSELECT id, distance FROM ann_search((SELECT * FROM docs WHERE lang = 'en'), embedding, [0.1, 0.9, 0.2], k => 5);\n```")
        .build()
}

#[derive(Debug)]
pub(crate) struct AnnSearchFunction;

impl TableFunction for AnnSearchFunction {
    fn name(&self) -> &'static str {
        Function::AnnSearch.name()
    }

    fn parameters(&self) -> &'static [&'static str] {
        &["rel", "vec", "query"]
    }

    fn options(&self) -> &'static [&'static str] {
        &[
            "k",
            "radius",
            "metric",
            "p",
            "id",
            "rank_column",
            "distance_column",
            "recall",
            "algorithm",
            "precision",
        ]
    }

    fn plan(&self, call: &mut Call<'_>) -> Result<LogicalPlan> {
        let plan = call.relation("rel")?;
        let base = Side {
            vector: call.column("vec", &plan)?,
            columns: plan
                .schema()
                .columns()
                .into_iter()
                .map(Expr::Column)
                .collect(),
            plan,
        };
        let queries = Side {
            plan: LogicalPlanBuilder::empty(true).build()?,
            columns: Vec::new(),
            vector: call.vector("query")?,
        };
        let (mut join, options) = join(Function::AnnSearch, call, queries, base)?;
        // `PREPARE` must know the type of every parameter, or of none.
        if let Expr::Placeholder(parameter) = &mut join.queries.vector {
            let rows = join.base.vector.get_type(join.base.plan.schema())?;
            let is_bits = rows.is_binary()
                || options
                    .metric()
                    .is_ok_and(|metric| metric == Metric::BitHamming);
            let data_type = if is_bits {
                rows
            } else {
                DataType::new_list(DataType::Float64, true)
            };
            parameter
                .field
                .get_or_insert(Field::new("", data_type, true).into());
        }
        join.plan(options)
    }
}
