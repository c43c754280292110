//! The join on one shard of its base, with what a merge needs in its result.

use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::error::Result;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, is_null, lit};
use datafusion::physical_expr::{PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::projection::ProjectionExec;

use super::{Base, KnnJoinExec, NullDistances};

pub(crate) struct Shard {
    /// Its result has the query's number after the queries' columns, and the ties after the base's.
    pub plan: Arc<dyn ExecutionPlan>,
    /// The order of one query's matches.
    pub best_first: Vec<PhysicalSortExpr>,
    pub k: usize,
    pub rank_column: usize,
    /// The columns of the whole join's result.
    pub result_columns: Vec<usize>,
}

impl KnnJoinExec {
    /// How many columns of the queries are the result's.
    pub(crate) fn query_columns(&self) -> usize {
        self.spec.widths[0]
    }

    pub(crate) fn searches_stored_index(&self) -> bool {
        matches!(&self.base, Base::Index(base) if base.snapshot.manifest.is_some())
    }

    /// `queries` are this join's, with a number after their [`query_columns`](Self::query_columns).
    pub(crate) fn shard(&self, queries: Arc<dyn ExecutionPlan>) -> Result<Shard> {
        let mut spec = (*self.spec).clone();
        let ([left, right], ties) = (spec.widths, spec.ties.len());
        let (base, tie_fields) = self
            .base
            .repeating(right + spec.keys..right + spec.keys + ties, right)?;
        let mut fields = spec.schema.fields().to_vec();
        fields.splice(
            left + right..left + right,
            tie_fields.into_iter().map(Arc::new),
        );
        fields.insert(left, Arc::clone(&queries.schema().fields()[left]));
        let moved = |column| {
            column + usize::from(column >= left) + ties * usize::from(column >= left + right)
        };

        let result_columns = (0..spec.schema.fields().len()).map(moved).collect();
        spec.schema = Arc::new(Schema::new_with_metadata(
            fields,
            spec.schema.metadata().clone(),
        ));
        spec.widths = [left + 1, right + ties];
        let read = spec
            .condition
            .iter_mut()
            .flat_map(|condition| &mut condition.columns);
        read.for_each(|column| *column = moved(*column));

        let rank_column = moved(left + right);
        // A sort would put -0 before 0.
        let distance = BinaryExpr::new(
            column(&spec.schema, rank_column + 1),
            Operator::Plus,
            lit(0.0),
        );
        let mut best_first = vec![
            PhysicalSortExpr::new_default(is_null(column(&spec.schema, rank_column))?),
            PhysicalSortExpr::new(
                Arc::new(distance),
                SortOptions::new(false, spec.nulls == NullDistances::First),
            ),
        ];
        let tie = |(index, &options)| PhysicalSortExpr::new(column(&spec.schema, index), options);
        best_first.extend((rank_column - ties..).zip(&spec.ties).map(tie));
        Ok(Shard {
            k: spec.search.k,
            plan: Arc::new(Self::new(queries, base, Arc::new(spec))),
            best_first,
            rank_column,
            result_columns,
        })
    }
}

impl Base {
    /// The base with a copy of some `columns` at `place`, and the fields of the copies.
    fn repeating(
        &self,
        columns: std::ops::Range<usize>,
        place: usize,
    ) -> Result<(Self, Vec<Field>)> {
        let (mut exprs, schema) = match self {
            Self::Plan(plan) => {
                let schema = plan.schema();
                (
                    Vec::from_iter((0..schema.fields().len()).map(|index| column(&schema, index))),
                    schema,
                )
            }
            Self::Index(base) => (
                base.columns.clone(),
                Arc::clone(&base.snapshot.definition.schema),
            ),
        };
        let copies = exprs[columns].to_vec();
        let field = |(index, expr): (usize, &Arc<dyn PhysicalExpr>)| {
            Ok(Field::new(
                format!("__tie_{index}"),
                expr.data_type(&schema)?,
                true,
            ))
        };
        let fields: Vec<_> = copies
            .iter()
            .enumerate()
            .map(field)
            .collect::<Result<_>>()?;
        exprs.splice(place..place, copies);
        let mut base = self.clone();
        match &mut base {
            Self::Plan(_) if fields.is_empty() => {}
            Self::Plan(plan) => {
                let mut names =
                    Vec::from_iter(schema.fields().iter().map(|field| field.name().clone()));
                names.splice(
                    place..place,
                    fields.iter().map(|field| field.name().clone()),
                );
                *plan = Arc::new(ProjectionExec::try_new(
                    exprs.into_iter().zip(names),
                    Arc::clone(plan),
                )?);
            }
            Self::Index(base) => base.columns = exprs,
        }
        Ok((base, fields))
    }
}

fn column(schema: &Schema, index: usize) -> Arc<dyn PhysicalExpr> {
    Arc::new(Column::new(schema.field(index).name(), index))
}
