//! The one logical node that every operation of this extension shares.

use std::any::Any;
use std::cmp::Ordering;
use std::fmt::{self, Debug};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Extension, Filter, LogicalPlan, UserDefinedLogicalNodeCore};
use datafusion::logical_expr_common::dyn_eq::{DynEq, DynHash};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::FilterExec;

use super::Options;

/// What a [`node`] does.
///
/// The optimizer drops the columns of the inputs that [`needed_columns`](Self::needed_columns) does
/// not ask for, and keeps the order of the rest. So an operation finds its columns by name, or by
/// counting from an end where it needs them all.
pub(crate) trait Operation: Any + Debug + DynEq + DynHash + Send + Sync {
    /// The node's name in `EXPLAIN`.
    fn name(&self) -> &'static str;

    /// The result's columns. This is asked again whenever the inputs change.
    fn schema(&self, inputs: &[LogicalPlan]) -> Result<DFSchema>;

    /// For each input, the columns needed to give the columns `outputs` of the result.
    fn needed_columns(&self, inputs: &[LogicalPlan], outputs: &[usize]) -> Vec<Vec<usize>>;

    fn execution_plan(&self, planned: Planned<'_>) -> Result<Arc<dyn ExecutionPlan>>;
}

/// A node whose inputs are planned and whose parameters have values.
pub(crate) struct Planned<'a> {
    pub logical_inputs: &'a [LogicalPlan],
    pub inputs: Vec<Arc<dyn ExecutionPlan>>,
    pub schema: &'a DFSchema,
    pub options: &'a Options,
    pub session: &'a dyn Session,
}

/// A logical plan that applies `operation` to `inputs`. Filters above it stay above it.
pub(crate) fn node(
    operation: impl Operation,
    inputs: Vec<LogicalPlan>,
    options: Options,
) -> Result<LogicalPlan> {
    Node::new(Arc::new(operation), inputs, options, Vec::new()).map(Node::into_plan)
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub operation: Arc<dyn Operation>,
    pub inputs: Vec<LogicalPlan>,
    pub options: Options,
    /// Conditions on the result, such as `random() < 0.1`; see [`Node::intercept`].
    pub filters: Vec<Expr>,
    pub schema: DFSchemaRef,
}

impl Node {
    pub fn new(
        operation: Arc<dyn Operation>,
        inputs: Vec<LogicalPlan>,
        options: Options,
        filters: Vec<Expr>,
    ) -> Result<Self> {
        Ok(Self {
            schema: Arc::new(operation.schema(&inputs)?),
            operation,
            inputs,
            options,
            filters,
        })
    }

    fn into_plan(self) -> LogicalPlan {
        let node = Arc::new(self);
        LogicalPlan::Extension(Extension { node })
    }

    pub fn of(plan: &LogicalPlan) -> Option<&Self> {
        match plan {
            LogicalPlan::Extension(extension) => extension.node.as_any().downcast_ref(),
            _ => None,
        }
    }

    pub fn execution_plan(
        &self,
        inputs: Vec<Arc<dyn ExecutionPlan>>,
        session: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let planned = Planned {
            logical_inputs: &self.inputs,
            inputs,
            schema: &self.schema,
            options: &self.options,
            session,
        };
        let mut plan = self.operation.execution_plan(planned)?;
        for filter in &self.filters {
            let predicate = session.create_physical_expr(filter.clone(), &self.schema)?;
            plan = Arc::new(FilterExec::try_new(predicate, plan)?);
        }
        Ok(plan)
    }

    /// DataFusion pushes a condition that names no column into every input of an extension node. If
    /// it is volatile, that samples the inputs and not the result, so the node takes it back.
    fn intercept<'a>(&self, inputs: &'a [LogicalPlan]) -> Option<&'a Expr> {
        let added = |(new, old): (&'a LogicalPlan, &LogicalPlan)| match new {
            LogicalPlan::Filter(filter)
                if filter.predicate.is_volatile() && *filter.input == *old =>
            {
                Some(&filter.predicate)
            }
            _ => None,
        };
        inputs
            .iter()
            .zip(&self.inputs)
            .map(added)
            .reduce(Option::and)?
    }

    fn parts(&self) -> (&'static str, &[LogicalPlan], &Options, &[Expr]) {
        (
            self.operation.name(),
            &self.inputs,
            &self.options,
            &self.filters,
        )
    }
}

/// Puts the conditions that a node took back above it, where their parameters and subqueries are seen.
#[derive(Debug)]
pub(super) struct RaiseFilters;

impl OptimizerRule for RaiseFilters {
    fn name(&self) -> &str {
        "cuda_raise_filters"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        let Some(node) = Node::of(&plan).filter(|node| !node.filters.is_empty()) else {
            return Ok(Transformed::no(plan));
        };
        let mut node = node.clone();
        let mut filters = std::mem::take(&mut node.filters).into_iter();
        let above = |plan, filter| Filter::try_new(filter, Arc::new(plan)).map(LogicalPlan::Filter);
        filters
            .try_fold(node.into_plan(), above)
            .map(Transformed::yes)
    }
}

impl UserDefinedLogicalNodeCore for Node {
    fn name(&self) -> &str {
        self.operation.name()
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.inputs.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        self.options.expressions()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.operation.name(), self.options)?;
        self.filters
            .iter()
            .try_for_each(|filter| write!(f, " filter={filter}"))
    }

    fn with_exprs_and_inputs(
        &self,
        exprs: Vec<Expr>,
        mut inputs: Vec<LogicalPlan>,
    ) -> Result<Self> {
        let mut filters = self.filters.clone();
        if let Some(filter) = self.intercept(&inputs) {
            filters.push(filter.clone());
            inputs.clone_from(&self.inputs);
        }
        // DataFusion offers to read a struct's fields below the node, in columns that it appends. It
        // gives that up when they are not in the result.
        let width = |plan: &LogicalPlan| plan.schema().fields().len();
        if (inputs.iter().zip(&self.inputs)).any(|(new, old)| width(new) > width(old)) {
            inputs.clone_from(&self.inputs);
        }
        let options = self.options.with_expressions(exprs);
        // The optimizer comes here for each of its rules, and few of them change an input's columns.
        let is_same =
            |(new, old): (&LogicalPlan, &LogicalPlan)| Arc::ptr_eq(new.schema(), old.schema());
        if !inputs.iter().zip(&self.inputs).all(is_same) {
            return Self::new(Arc::clone(&self.operation), inputs, options, filters);
        }
        Ok(Self {
            operation: Arc::clone(&self.operation),
            schema: Arc::clone(&self.schema),
            inputs,
            options,
            filters,
        })
    }

    fn necessary_children_exprs(&self, outputs: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(self.operation.needed_columns(&self.inputs, outputs))
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        (*self.operation).dyn_eq(&*other.operation) && self.parts() == other.parts()
    }
}

impl Eq for Node {}

impl PartialOrd for Node {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.parts()
            .partial_cmp(&other.parts())
            .filter(|order| order.is_ne() || self == other)
    }
}

impl Hash for Node {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (*self.operation).dyn_hash(state);
        self.parts().hash(state);
    }
}
