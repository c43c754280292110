//! `pairwise_distances`: each query with its distances to every row of a base.

mod base;
mod exec;

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::{DFSchema, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{Documentation, Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_cuda_kernels::distance::Metric;

use super::SECTION;
use crate::config::Settings;
use crate::planner::{Call, Operation, Planned, TableFunction, node};
use crate::vector::check_type;
use exec::PairwiseDistancesExec;

const NAME: &str = "pairwise_distances";
const DISTANCES: &str = "distances";

pub(crate) fn documentation() -> Documentation {
    let description = "Returns the rows of `queries`, each with one more column, `distances`: a list of `FLOAT` that \
        holds its distance to every row of `base`, in the order of `base_id`.";
    let syntax = "pairwise_distances(queries, query_vec, base, base_vec, base_id [, metric => 'l2', p => ...])";
    Documentation::builder(SECTION, description, syntax)
        .with_argument("queries, base", "a table, view or CTE by name, a file's path, or a subquery in parentheses.")
        .with_argument("query_vec, base_vec", "the vector column of each, or an expression that gives one.")
        .with_argument("base_id", "the column that orders the distances. NULL sorts last.")
        .with_argument("metric", "the name of a distance function, less `_distance`.")
        .with_argument("p", "the order of `minkowski`.")
        .with_sql_example("```sql\nSELECT id, distances FROM pairwise_distances(docs, v, topics, v, id, metric => 'cosine');\n```")
        .build()
}

/// The function, and its operation. The first input has the queries' columns and then their vector;
/// the second has the base's id and vector.
#[derive(Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct PairwiseDistances;

impl TableFunction for PairwiseDistances {
    fn name(&self) -> &'static str {
        NAME
    }

    fn parameters(&self) -> &'static [&'static str] {
        &["queries", "query_vec", "base", "base_vec", "base_id"]
    }

    fn options(&self) -> &'static [&'static str] {
        &["metric", "p"]
    }

    fn plan(&self, call: &mut Call<'_>) -> Result<LogicalPlan> {
        let (queries, base) = (call.relation("queries")?, call.relation("base")?);
        if queries.schema().has_column_with_unqualified_name(DISTANCES) {
            return plan_err!(
                "{NAME} adds a column '{DISTANCES}', but the queries have one: rename it in a subquery"
            );
        }
        let mut query_columns: Vec<_> = queries
            .schema()
            .columns()
            .into_iter()
            .map(Expr::Column)
            .collect();
        query_columns.push(call.column("query_vec", &queries)?.alias("__query_vec"));
        let base_columns = [
            call.column("base_id", &base)?.alias("__base_id"),
            call.column("base_vec", &base)?.alias("__base_vec"),
        ];
        let inputs = vec![
            LogicalPlanBuilder::from(queries)
                .project(query_columns)?
                .build()?,
            LogicalPlanBuilder::from(base)
                .project(base_columns)?
                .build()?,
        ];
        let options = call.options()?;
        if options.are_bound() {
            check_vectors(&inputs, options.metric()?)?;
        }
        node(Self, inputs, options)
    }
}

impl Operation for PairwiseDistances {
    fn name(&self) -> &'static str {
        "PairwiseDistances"
    }

    fn schema(&self, inputs: &[LogicalPlan]) -> Result<DFSchema> {
        let mut fields: Vec<_> = inputs[0]
            .schema()
            .iter()
            .map(|(table, field)| (table.cloned(), Arc::clone(field)))
            .collect();
        fields.pop();
        fields.push((
            None,
            Arc::new(Field::new(
                DISTANCES,
                DataType::new_large_list(DataType::Float32, true),
                true,
            )),
        ));
        DFSchema::new_with_metadata(fields, Default::default())
    }

    fn needed_columns(&self, inputs: &[LogicalPlan], outputs: &[usize]) -> Vec<Vec<usize>> {
        let vector = inputs[0].schema().fields().len() - 1;
        let kept = outputs.iter().copied().filter(|&column| column != vector);
        vec![kept.chain([vector]).collect(), vec![0, 1]]
    }

    fn execution_plan(&self, planned: Planned<'_>) -> Result<Arc<dyn ExecutionPlan>> {
        let metric = planned.options.metric()?;
        check_vectors(planned.logical_inputs, metric)?;
        let settings = Settings::of(planned.session.config_options())?;
        Ok(Arc::new(PairwiseDistancesExec::try_new(
            planned.inputs,
            Arc::clone(planned.schema.inner()),
            metric,
            settings,
            planned.session.config().target_partitions(),
        )?))
    }
}

#[cfg(feature = "proto")]
pub(super) fn codecs(registry: &mut crate::codec::Registry) {
    registry.operation::<PairwiseDistances>();
    registry.plan::<PairwiseDistancesExec>();
}

fn check_vectors(inputs: &[LogicalPlan], metric: Metric) -> Result<()> {
    let mut vectors = inputs
        .iter()
        .filter_map(|input| input.schema().fields().last());
    vectors.try_for_each(|vector| check_type(NAME, vector.data_type(), metric))
}
