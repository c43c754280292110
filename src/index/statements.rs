//! The rules for statements that name an index: one snapshot for each, and `DELETE` and `UPDATE` as queries.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::utils::take_function_args;
use datafusion::common::{DFSchema, not_impl_err};
use datafusion::config::ConfigOptions;
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, Projection, TableSource, WriteOp,
};
use datafusion::optimizer::{AnalyzerRule, OptimizerConfig, OptimizerRule};
use datafusion::physical_plan::ExecutionPlan;

use super::change::Kind;
use super::current::Index;
use super::table::{IndexTable, ROW_ID};
use super::write::{COUNT, IndexWriteExec};
use crate::planner::{Operation, Options, Planned, node};

pub(super) fn register(builder: &mut SessionStateBuilder) {
    builder
        .analyzer_rules()
        .get_or_insert_default()
        .push(Arc::new(PinSnapshots));
    // `PREPARE` optimises without analysing, so this is the first place that every statement passes.
    builder
        .optimizer()
        .get_or_insert_default()
        .rules
        .insert(0, Arc::new(PlanChanges));
}

/// Has all the mentions of an index in a statement read one version.
#[derive(Debug)]
struct PinSnapshots;

impl AnalyzerRule for PinSnapshots {
    fn name(&self) -> &str {
        "cuda_index_snapshots"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let (mut pins, mut mentions) = (Vec::<(Arc<Index>, Arc<_>)>::new(), 0);
        plan.apply_with_subqueries(|plan| {
            let table = match plan {
                LogicalPlan::TableScan(scan) => IndexTable::of(&scan.source),
                LogicalPlan::Dml(statement) => IndexTable::of(&statement.target),
                _ => None,
            };
            if let Some(IndexTable { index, .. }) = table {
                mentions += 1;
                if !pins.iter().any(|(known, _)| Arc::ptr_eq(known, index)) {
                    pins.push((Arc::clone(index), Arc::default()));
                }
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        if mentions == pins.len() {
            return Ok(plan);
        }
        let pinned = |source: &Arc<dyn TableSource>| {
            let table = IndexTable::of(source)?;
            let (_, pin) = pins
                .iter()
                .find(|(index, _)| Arc::ptr_eq(index, &table.index))?;
            Some(provider_as_source(Arc::new(table.pinned(pin))))
        };
        let pin = |mut plan: LogicalPlan| {
            let source = match &mut plan {
                LogicalPlan::TableScan(scan) => &mut scan.source,
                LogicalPlan::Dml(statement) => &mut statement.target,
                _ => return Ok(Transformed::no(plan)),
            };
            let is_index = pinned(source).map(|pinned| *source = pinned).is_some();
            Ok(Transformed::new_transformed(plan, is_index))
        };
        plan.transform_up_with_subqueries(pin).data()
    }
}

/// DataFusion hands a table's `delete_from` and `update` only those conditions that are simple, and drops
/// the rest. So the statement becomes a query for the ids of its rows, under a node that removes them.
#[derive(Debug)]
struct PlanChanges;

impl OptimizerRule for PlanChanges {
    fn name(&self) -> &str {
        "cuda_index_changes"
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        plan_change(plan)
    }
}

fn plan_change(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let statement = match &plan {
        LogicalPlan::Analyze(_) => {
            return plan.map_children(plan_change);
        }
        LogicalPlan::Dml(statement) => statement,
        _ => return Ok(Transformed::no(plan)),
    };
    let (kind, table) = match (&statement.op, IndexTable::of(&statement.target)) {
        (WriteOp::Delete, Some(table)) => (Kind::Delete, table),
        (WriteOp::Update, Some(table)) => (Kind::Update, table),
        _ => return Ok(Transformed::no(plan)),
    };
    let mut input = with_row_ids(&statement.input, &table.index)?;
    if kind == Kind::Delete {
        input = LogicalPlan::Projection(Projection::try_new(
            vec![last_column(&input)],
            Arc::new(input),
        )?);
    }
    let index = Arc::clone(&table.index);
    node(Remove { index, kind }, vec![input], Options::new(ROW_ID)).map(Transformed::yes)
}

/// The same plan with a last column that names the index's row.
fn with_row_ids(plan: &LogicalPlan, index: &Arc<Index>) -> Result<LogicalPlan> {
    let refusal = || not_impl_err!("DELETE and UPDATE on an index take no joins: use IN or EXISTS");
    match plan {
        LogicalPlan::TableScan(scan) => match IndexTable::of(&scan.source) {
            Some(table) if Arc::ptr_eq(&table.index, index) && scan.projection.is_none() => {
                let source = provider_as_source(Arc::new(table.with_row_ids()));
                LogicalPlanBuilder::scan(scan.table_name.clone(), source, None)?.build()
            }
            _ => refusal(),
        },
        LogicalPlan::Projection(_)
        | LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Filter(_)
        | LogicalPlan::Limit(_) => {
            let (input, mut exprs) = (with_row_ids(plan.inputs()[0], index)?, plan.expressions());
            if let LogicalPlan::Projection(_) = plan {
                exprs.push(last_column(&input));
            }
            plan.with_new_exprs(exprs, vec![input])
        }
        _ => refusal(),
    }
}

fn last_column(plan: &LogicalPlan) -> Expr {
    plan.schema()
        .qualified_field(plan.schema().fields().len() - 1)
        .into()
}

#[derive(Debug)]
struct Remove {
    index: Arc<Index>,
    kind: Kind,
}

impl Operation for Remove {
    fn name(&self) -> &'static str {
        match self.kind {
            Kind::Update => "IndexUpdate",
            _ => "IndexDelete",
        }
    }

    fn schema(&self, _: &[LogicalPlan]) -> Result<DFSchema> {
        Arc::clone(&COUNT).try_into()
    }

    fn needed_columns(&self, inputs: &[LogicalPlan], _: &[usize]) -> Vec<Vec<usize>> {
        vec![(0..inputs[0].schema().fields().len()).collect()]
    }

    fn execution_plan(&self, planned: Planned<'_>) -> Result<Arc<dyn ExecutionPlan>> {
        let [input] = take_function_args(self.name(), planned.inputs)?;
        IndexWriteExec::plan(input, &self.index, self.kind, planned.session)
    }
}

impl PartialEq for Remove {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.index, &other.index) && self.kind == other.kind
    }
}

impl Eq for Remove {}

impl Hash for Remove {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.kind.hash(state);
    }
}
