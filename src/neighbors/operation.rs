//! The logical form of a neighbour join, which the function and the rewrites both plan.

use std::fmt::Display;
use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::utils::take_function_args;
use datafusion::common::{DFSchema, TableReference, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::type_coercion::binary::comparison_coercion;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Projection, SortExpr};
use datafusion::physical_expr::expressions::cast;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion_cuda_kernels::index::{Algorithm, Request};
use datafusion_cuda_kernels::neighbors::Search;

use super::exec::{Base, Condition, Function, KnnJoinExec, NullDistances, Spec, sql_radius};
use super::knn_join::NAME;
use super::options;
use super::sides::{self, physical_columns};
use crate::config::Settings;
use crate::index::IndexBase;
use crate::planner::{Operation, Options, Planned, node};
use crate::vector::check_type;

/// A join whose result is the queries' columns, the base's, the rank and the distance.
pub(super) struct KnnJoin {
    pub queries: Side,
    pub base: Side,
    /// Pairs of a query's and a base row's expression that must be equal, and not NULL.
    pub keys: Vec<[Expr; 2]>,
    /// The order of base rows that are equally near.
    pub ties: Vec<SortExpr>,
    /// What else a match must meet, over the result's columns. Rows that fail it take no rank.
    pub condition: Option<Expr>,
    /// A column of the queries that holds the radius, the same in every row, if planning cannot know it.
    pub radius_column: Option<String>,
    pub origin: Origin,
    pub rank: String,
    pub distance: String,
}

pub(super) struct Side {
    pub plan: LogicalPlan,
    /// What the result takes of the plan.
    pub columns: Vec<Expr>,
    pub vector: Expr,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
pub(super) enum Origin {
    KnnJoin,
    /// With one query, or with those of a lateral join.
    AnnSearch {
        is_left: bool,
    },
    /// Plain SQL, whose k may be 0 and has no default.
    Rewrite {
        nulls: NullDistances,
        is_left: bool,
    },
}

impl Origin {
    pub fn function(self) -> Function {
        match self {
            Self::AnnSearch { .. } => Function::AnnSearch,
            _ => Function::KnnJoin,
        }
    }
}

impl KnnJoin {
    pub fn plan(self, options: Options) -> Result<LogicalPlan> {
        let operation = KnnJoinOperation {
            keys: self.keys.len(),
            ties: self
                .ties
                .iter()
                .map(|tie| SortOptions::new(!tie.asc, tie.nulls_first))
                .collect(),
            condition: self.condition,
            radius_column: self.radius_column,
            origin: self.origin,
            rank: self.rank,
            distance: self.distance,
        };
        let (queries, base) = (self.queries.plan.schema(), self.base.plan.schema());
        for [left, right] in &self.keys {
            key_type(left, &left.get_type(queries)?, &right.get_type(base)?)?;
        }
        let keys = self.keys.into_iter().map(|[left, right]| (left, right));
        let (query_keys, mut base_keys): (Vec<_>, Vec<_>) = keys.unzip();
        base_keys.extend(self.ties.into_iter().map(|tie| tie.expr));
        let inputs = vec![self.queries.input(query_keys)?, self.base.input(base_keys)?];
        if options.are_bound() {
            operation.request(&options, &inputs)?;
        }
        node(operation, inputs, options)
    }
}

fn key_type(key: impl Display, query: &DataType, base: &DataType) -> Result<DataType> {
    comparison_coercion(query, base).ok_or_else(|| {
        plan_datafusion_err!(
            "{NAME} cannot partition by {key}: it is {query} in the queries and {base} in the base"
        )
    })
}

impl Side {
    fn input(mut self, keys: Vec<Expr>) -> Result<LogicalPlan> {
        let keys = keys.into_iter().enumerate();
        self.columns
            .extend(keys.map(|(index, key)| key.alias(format!("__knn_key_{index}"))));
        self.columns.push(self.vector.alias("__knn_vector"));
        Projection::try_new(self.columns, Arc::new(self.plan)).map(LogicalPlan::Projection)
    }
}

/// Each input has its columns of the result, then its keys, then in the base its ties, then its vector.
#[derive(Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "proto", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct KnnJoinOperation {
    keys: usize,
    #[cfg_attr(feature = "proto", serde(with = "crate::codec::sort_options"))]
    pub ties: Vec<SortOptions>,
    #[cfg_attr(feature = "proto", serde(with = "crate::codec::exprs"))]
    condition: Option<Expr>,
    radius_column: Option<String>,
    pub origin: Origin,
    rank: String,
    distance: String,
}

impl KnnJoinOperation {
    /// How many of each input's columns are the result's.
    fn widths(&self, inputs: &[LogicalPlan]) -> [usize; 2] {
        let width = |input: &LogicalPlan| input.schema().fields().len() - self.keys - 1;
        [width(&inputs[0]), width(&inputs[1]) - self.ties.len()]
    }

    /// The inputs, with each key cast to one type. DataFusion settles the type of a `UNION` or a `CASE` only
    /// after the join is first planned.
    fn with_common_keys(&self, planned: &Planned<'_>) -> Result<[Arc<dyn ExecutionPlan>; 2]> {
        let mut inputs = take_function_args(NAME, planned.inputs.iter().cloned())?;
        let widths = self.widths(planned.logical_inputs);
        for key in 0..self.keys {
            let field = |side: usize| inputs[side].schema().field(widths[side] + key).clone();
            let common = key_type(
                format!("key {}", key + 1),
                field(0).data_type(),
                field(1).data_type(),
            )?;
            for (input, width) in inputs.iter_mut().zip(widths) {
                let schema = input.schema();
                if *schema.field(width + key).data_type() != common {
                    let mut columns = physical_columns(&schema, 0..schema.fields().len());
                    let column = &mut columns[width + key].0;
                    *column = cast(Arc::clone(column), &schema, common.clone())?;
                    *input = Arc::new(ProjectionExec::try_new(columns, Arc::clone(input))?);
                }
            }
        }
        Ok(inputs)
    }

    /// The columns of `schema` that the condition reads.
    fn condition_columns(&self, schema: &DFSchema) -> Vec<usize> {
        let columns = self.condition.iter().flat_map(Expr::column_refs);
        let mut indices: Vec<_> = columns
            .filter_map(|column| schema.maybe_index_of_column(column))
            .collect();
        indices.sort_unstable();
        indices
    }

    fn radius_column(&self, schema: &DFSchema) -> Option<usize> {
        schema.index_of_column_by_name(None, self.radius_column.as_ref()?)
    }

    /// Checks the options and the vectors' types.
    fn request(&self, options: &Options, inputs: &[LogicalPlan]) -> Result<Request> {
        let (function, metric) = (self.origin.function(), options.metric()?);
        for vector in inputs
            .iter()
            .filter_map(|input| input.schema().fields().last())
        {
            check_type(function.name(), vector.data_type(), metric)?;
        }
        if !matches!(self.origin, Origin::Rewrite { .. }) {
            return options::request(function.name(), options, function == Function::AnnSearch);
        }
        let k = match options.integer("k")? {
            Some(k) if k < 0 => return plan_err!("LIMIT must be 0 or more, but is {k}"),
            k => k.map_or(usize::MAX, |k| k as usize),
        };
        let search = Search {
            radius: options.float("radius")?.map_or(f64::INFINITY, sql_radius),
            ..Search::nearest(metric, k)
        };
        Ok(options::resolved(search, 1.0, Algorithm::Exact))
    }
}

impl Operation for KnnJoinOperation {
    fn name(&self) -> &'static str {
        "KnnJoin"
    }

    fn schema(&self, inputs: &[LogicalPlan]) -> Result<DFSchema> {
        // The function's `keep_unmatched` may be a parameter, which has no value yet.
        let may_miss = !matches!(
            self.origin,
            Origin::Rewrite { is_left: false, .. } | Origin::AnnSearch { is_left: false }
        );
        let [queries, base] = self.widths(inputs);
        let field = |nullable: bool| {
            move |(table, field): (Option<&TableReference>, &FieldRef)| {
                let field = Field::clone(field).with_nullable(nullable || field.is_nullable());
                (table.cloned(), Arc::new(field))
            }
        };
        let added = [
            (&self.rank, DataType::UInt64),
            (&self.distance, DataType::Float64),
        ];
        let fields = (inputs[0].schema().iter().take(queries).map(field(false)))
            .chain(inputs[1].schema().iter().take(base).map(field(may_miss)))
            .chain(
                added.map(|(name, data_type)| (None, Arc::new(Field::new(name, data_type, true)))),
            );
        let metadata = inputs
            .iter()
            .rev()
            .flat_map(|input| input.schema().metadata().clone());
        DFSchema::new_with_metadata(fields.collect(), metadata.collect())
    }

    fn needed_columns(&self, inputs: &[LogicalPlan], outputs: &[usize]) -> Vec<Vec<usize>> {
        let widths = self.widths(inputs);
        let needed = |side: usize| {
            let (schema, first) = (inputs[side].schema(), side * widths[0]);
            let mut read = self.condition_columns(schema);
            read.extend(self.radius_column(schema));
            let is_needed = |column: &usize| {
                *column >= widths[side]
                    || outputs.contains(&(first + column))
                    || read.contains(column)
            };
            (0..schema.fields().len()).filter(is_needed).collect()
        };
        vec![needed(0), needed(1)]
    }

    fn execution_plan(&self, planned: Planned<'_>) -> Result<Arc<dyn ExecutionPlan>> {
        let condition = |expr: &Expr| -> Result<Condition> {
            let columns = self.condition_columns(planned.schema);
            let field = |&index: &usize| {
                let (table, field) = planned.schema.qualified_field(index);
                (table.cloned(), Arc::clone(field))
            };
            let schema = DFSchema::new_with_metadata(
                columns.iter().map(field).collect(),
                Default::default(),
            )?;
            Ok(Condition {
                predicate: planned
                    .session
                    .create_physical_expr(expr.clone(), &schema)?,
                schema: Arc::clone(schema.inner()),
                columns,
            })
        };
        let (nulls, keep_unmatched) = match self.origin {
            Origin::AnnSearch { is_left } => (NullDistances::Skip, is_left),
            Origin::KnnJoin => (
                NullDistances::Skip,
                planned.options.boolean("keep_unmatched")?.unwrap_or(false),
            ),
            Origin::Rewrite { nulls, is_left } => (nulls, is_left),
        };
        let settings = Settings::of(planned.session.config_options())?;
        let mut request = self.request(planned.options, planned.logical_inputs)?;
        let [queries, base] = self.with_common_keys(&planned)?;
        // The partitions of an index are searched as those of a plain table are.
        let index = IndexBase::of(&base, request.search.metric).filter(|_| self.keys == 0);
        if let (Origin::Rewrite { .. }, Some(_)) = (self.origin, &index) {
            request = options::resolved(request.search, settings.recall, Algorithm::Auto);
        }
        let spec = Spec {
            function: self.origin.function(),
            search: request.search,
            recall: request.recall,
            algorithm: request.algorithm,
            widths: self.widths(planned.logical_inputs),
            radius_column: self.radius_column(planned.schema),
            keys: self.keys,
            ties: self.ties.clone(),
            condition: self.condition.as_ref().map(condition).transpose()?,
            nulls,
            keep_unmatched,
            schema: Arc::clone(planned.schema.inner()),
            settings,
        };
        let is_plain_sql = matches!(self.origin, Origin::Rewrite { .. });
        if is_plain_sql
            && index.is_none()
            && sides::pays_to_swap(&spec, &queries, &base, planned.session)
        {
            return sides::swapped(spec, queries, base);
        }
        let base = index.map_or(Base::Plan(base), Base::Index);
        Ok(Arc::new(KnnJoinExec::new(queries, base, Arc::new(spec))))
    }
}
