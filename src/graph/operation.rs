//! The logical form of both functions, and their options.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::utils::take_function_args;
use datafusion::common::{DFSchema, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, Projection};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_cuda_kernels::graph::{Algorithm, Graph};

use super::exec::{GraphExec, Spec};
use super::functions::Function;
use crate::config::Settings;
use crate::neighbors::options;
use crate::planner::{Operation, Options, Planned, TableFunction, node};
use crate::vector::check_type;

/// Its one input has the keys of the partitions, the id, and the vector.
#[derive(Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct GraphOperation {
    pub function: Function,
    /// The result's columns.
    pub names: Vec<String>,
}

impl GraphOperation {
    pub fn plan(
        self,
        relation: LogicalPlan,
        columns: Vec<Expr>,
        options: Options,
    ) -> Result<LogicalPlan> {
        let named = |(index, column): (usize, Expr)| column.alias(format!("__graph_{index}"));
        let columns = columns.into_iter().enumerate().map(named).collect();
        let input = LogicalPlan::Projection(Projection::try_new(columns, Arc::new(relation))?);
        if options.are_bound() {
            self.graph(&options, &input)?;
        }
        node(self, vec![input], options)
    }

    /// Checks the options and the vectors' type.
    fn graph(&self, options: &Options, input: &LogicalPlan) -> Result<Graph> {
        let name = self.function.name();
        let search = options::search(name, options)?;
        check_type(name, type_from_end(input, 0), search.metric)?;
        if self.function == Function::NearDuplicates && options.float("radius")?.is_none() {
            return plan_err!("{name} needs a radius, such as radius => 0.05");
        }
        let algorithms = Algorithm::ALL.map(|algorithm| (algorithm.name(), algorithm));
        let algorithm = options::choice(name, options, "algorithm", &algorithms)?;
        let default_recall = match algorithm {
            Algorithm::Auto | Algorithm::Exact => 1.0,
            _ => options::DEFAULT_RECALL,
        };
        Ok(Graph {
            search,
            include_self: options.boolean("include_self")?.unwrap_or(false),
            recall: options::recall(name, options)?.unwrap_or(default_recall),
            algorithm,
        })
    }
}

fn type_from_end(input: &LogicalPlan, place: usize) -> &DataType {
    let fields = input.schema().fields();
    fields[fields.len() - 1 - place].data_type()
}

impl Operation for GraphOperation {
    fn name(&self) -> &'static str {
        match self.function {
            Function::KnnGraph => "KnnGraph",
            Function::NearDuplicates => "NearDuplicates",
        }
    }

    fn schema(&self, inputs: &[LogicalPlan]) -> Result<DFSchema> {
        let id = match type_from_end(&inputs[0], 1) {
            DataType::Dictionary(_, values) => values,
            plain => plain,
        };
        let types = [id, id, &DataType::UInt64, &DataType::Float64];
        let field =
            |(name, data_type): (&String, &DataType)| Field::new(name, data_type.clone(), false);
        let fields: Vec<_> = self.names.iter().zip(types).map(field).collect();
        // Without a qualifier, a join with a table that has an `id` would be ambiguous.
        DFSchema::try_from_qualified_schema(self.function.name(), &Schema::new(fields))
    }

    fn needed_columns(&self, inputs: &[LogicalPlan], _: &[usize]) -> Vec<Vec<usize>> {
        vec![(0..inputs[0].schema().fields().len()).collect()]
    }

    fn execution_plan(&self, planned: Planned<'_>) -> Result<Arc<dyn ExecutionPlan>> {
        let [input] = take_function_args(self.function.name(), planned.inputs)?;
        let spec = Spec {
            function: self.function,
            graph: self.graph(planned.options, &planned.logical_inputs[0])?,
            keys: input.schema().fields().len() - 2,
            schema: Arc::clone(planned.schema.inner()),
            settings: Settings::of(planned.session.config_options())?,
        };
        Ok(Arc::new(GraphExec::new(input, Arc::new(spec))))
    }
}
