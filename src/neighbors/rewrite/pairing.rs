//! What the forms have in common: two relations, conditions on their pairs, and a distance.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::alias::AliasGenerator;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Column, DFSchema};
use datafusion::error::Result;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    BinaryExpr, Expr, Filter, LogicalPlan, Operator, SortExpr, Subquery, cast, lit, when,
};
use datafusion_cuda_kernels::distance::Metric;

use crate::distance::DistanceCall;
use crate::neighbors::exec::NullDistances;
use crate::neighbors::knn_join::NAME;
use crate::neighbors::operation::{KnnJoin, Origin, Side};
use crate::neighbors::options;
use crate::planner::Options;

/// All the expressions here are over the columns of both relations.
pub(super) struct Pairing<'a> {
    pub queries: &'a LogicalPlan,
    pub base: &'a LogicalPlan,
    pub conditions: Vec<Expr>,
    /// Whether a query without a match gives a row.
    pub is_left: bool,
    pub names: &'a AliasGenerator,
}

/// A search, whose result has the columns of both relations and two more.
pub(super) struct Found {
    pub plan: LogicalPlan,
    pub rank: Expr,
    pub distance: Distance,
}

/// The distance that a search computes, and the name of its column.
pub(super) struct Distance {
    pub metric: Metric,
    query: Expr,
    pub row: Expr,
    pub name: String,
}

impl Distance {
    /// If `expr` is this distance or minus it, whether it is minus it.
    fn sign(&self, expr: &Expr) -> Option<bool> {
        let call = DistanceCall::of(expr).filter(|call| call.metric == self.metric)?;
        let is_same = |query: &Expr, row: &Expr| self.query == *query && self.row == *row;
        let is_same = is_same(call.left, call.right)
            || (self.metric.is_symmetric() && is_same(call.right, call.left));
        is_same.then_some(call.negated)
    }

    /// `expr` in terms of `column`, if it is this distance or minus it.
    pub fn read(&self, expr: &Expr, column: &Expr) -> Option<Expr> {
        // Unlike a minus sign, this never gives -0.
        self.sign(expr).map(|negated| {
            if negated {
                lit(0.0) - column.clone()
            } else {
                column.clone()
            }
        })
    }

    /// Whether it is NULL for a row that is all NULL, as `coalesce` would keep it from being.
    pub fn needs_a_row(&self) -> bool {
        let mut row = &self.row;
        while let Expr::Cast(cast) = row {
            row = &cast.expr;
        }
        row.try_as_col().is_some()
    }

    /// `expr` with this distance read from the search's column.
    pub fn substitute(&self, expr: Expr) -> Result<Expr> {
        let column = Expr::Column(Column::new_unqualified(&self.name));
        let replace = |expr: Expr| {
            Ok(self
                .read(&expr, &column)
                .map_or(Transformed::no(expr), Transformed::yes))
        };
        expr.transform_up(replace).data()
    }

    /// If `expr` orders rows as this distance does, or the other way, whether it is the other way.
    fn is_reversed_by(&self, expr: &Expr) -> Option<bool> {
        match similarity(expr) {
            Some(distance) => self.sign(distance).map(|negated| !negated),
            None => self.sign(expr),
        }
    }

    /// The radius that `condition` puts on this distance, if it does.
    fn radius(&self, condition: &Expr) -> Option<Expr> {
        let is_fixed = |bound: &Expr| !bound.any_column_refs() && is_movable(bound);
        let [lesser, greater] = ordered(condition)?;
        match (self.is_reversed_by(lesser), self.is_reversed_by(greater)) {
            (Some(false), _) if is_fixed(greater) => Some(greater.clone()),
            (_, Some(true)) if is_fixed(lesser) => Some(match similarity(greater) {
                // A little wider, since both subtractions round.
                Some(_) => lit(1.0 + 1e-12) - lesser.clone(),
                None => -cast(lesser.clone(), DataType::Float64),
            }),
            _ => None,
        }
    }
}

/// The distance in `1 - cosine_distance(a, b)`, which is how cosine similarity is written.
fn similarity(expr: &Expr) -> Option<&Expr> {
    let Expr::BinaryExpr(BinaryExpr {
        left,
        op: Operator::Minus,
        right,
    }) = expr
    else {
        return None;
    };
    let is_cosine =
        DistanceCall::of(right).is_some_and(|call| call.metric == Metric::Cosine && !call.negated);
    (is_cosine && **left == lit(1.0)).then_some(right)
}

impl Pairing<'_> {
    /// The first `k` pairs of each query in this order, if it starts with a distance.
    pub fn nearest(self, order: Vec<SortExpr>, k: Expr) -> Result<Option<Found>> {
        let mut order = order
            .into_iter()
            .filter(|key| !(reads_only(&key.expr, self.queries) && is_movable(&key.expr)));
        let Some(first) = order.next() else {
            return Ok(None);
        };
        let ties: Vec<_> = order.collect();
        let is_tie = |tie: &SortExpr| self.is_of_base(&tie.expr);
        let nearest_first = self
            .distance(&first.expr)
            .filter(|distance| distance.is_reversed_by(&first.expr) == Some(!first.asc));
        match nearest_first {
            Some(distance) if ties.iter().all(is_tie) => {
                let nulls = if first.nulls_first {
                    NullDistances::First
                } else {
                    NullDistances::Last
                };
                self.search(distance, ties, nulls, Options::new(NAME).with("k", k))
            }
            _ => Ok(None),
        }
    }

    /// All the pairs, if a condition puts a radius on a distance.
    pub fn within(self) -> Result<Option<Found>> {
        let bounded = |condition: &Expr| {
            let mut distances = ordered(condition)?
                .into_iter()
                .filter_map(|side| self.distance(side));
            distances.find(|distance| distance.radius(condition).is_some())
        };
        match self.conditions.iter().find_map(bounded) {
            Some(distance) => self.search(
                distance,
                Vec::new(),
                NullDistances::Skip,
                Options::new(NAME),
            ),
            None => Ok(None),
        }
    }

    /// The distance from a query to a base row that `expr` is, or is minus.
    fn distance(&self, expr: &Expr) -> Option<Distance> {
        let call =
            DistanceCall::of(similarity(expr).unwrap_or(expr)).filter(|_| is_movable(expr))?;
        let [query, row] = self.across(call.left, call.right)?;
        (call.metric.is_symmetric() || query == call.left).then(|| Distance {
            metric: call.metric,
            query: query.clone(),
            row: row.clone(),
            name: self.names.next("__knn_distance"),
        })
    }

    /// The two expressions as a query's and a base row's, if that is what they are.
    fn across<'e>(&self, a: &'e Expr, b: &'e Expr) -> Option<[&'e Expr; 2]> {
        let is_across = |[query, row]: &[&Expr; 2]| {
            (query.any_column_refs() || self.queries.schema().fields().is_empty())
                && row.any_column_refs()
                && reads_only(query, self.queries)
                && reads_only(row, self.base)
        };
        [[a, b], [b, a]].into_iter().find(is_across)
    }

    pub fn is_of_base(&self, expr: &Expr) -> bool {
        reads_only(expr, self.base) && is_movable(expr)
    }

    fn search(
        self,
        distance: Distance,
        ties: Vec<SortExpr>,
        nulls: NullDistances,
        options: Options,
    ) -> Result<Option<Found>> {
        // The condition stays as well: it may be strict.
        let radius = (self.conditions.iter()).find_map(|condition| distance.radius(condition));
        let origin = Origin::Rewrite {
            nulls: if radius.is_some() {
                NullDistances::Skip
            } else {
                nulls
            },
            is_left: self.is_left,
        };
        let vectors = [distance.query.clone(), distance.row.clone()];
        let names = [self.names.next("__knn_rank"), distance.name.clone()];
        let Some(mut join) = self.join(vectors, ties, origin, names, |expr| {
            distance.substitute(expr)
        })?
        else {
            return Ok(None);
        };
        let mut options = options::with_metric(options, distance.metric);
        match radius {
            Some(radius) if is_constant(&radius) => options = options.with("radius", radius),
            Some(radius) => {
                let name = join.radius_column.insert(self.names.next("__knn_radius"));
                let column = cast(radius, DataType::Float64).alias(&*name);
                join.queries.columns.push(column);
            }
            None => {}
        }
        Ok(Some(Found {
            rank: Expr::Column(Column::new_unqualified(&join.rank)),
            plan: join.plan(options)?,
            distance,
        }))
    }

    /// The join of a query's and a row's vectors, with each condition as a filter of the base, a key, or
    /// else, once `restate` has been applied, a test of candidates.
    pub fn join(
        &self,
        [query, row]: [Expr; 2],
        ties: Vec<SortExpr>,
        origin: Origin,
        [rank, distance]: [String; 2],
        restate: impl Fn(Expr) -> Result<Expr>,
    ) -> Result<Option<KnnJoin>> {
        if !self.conditions.iter().all(is_movable) {
            return Ok(None);
        }
        let (mut queries, mut base) = (whole(self.queries, query), whole(self.base, row));
        let (mut keys, mut guards, mut rest) = (Vec::<[Expr; 2]>::new(), Vec::new(), Vec::new());
        for condition in &self.conditions {
            if reads_only(condition, self.base) {
                base.plan =
                    LogicalPlan::Filter(Filter::try_new(condition.clone(), Arc::new(base.plan))?);
            } else if reads_only(condition, self.queries) && !self.is_left {
                queries.plan = LogicalPlan::Filter(Filter::try_new(
                    condition.clone(),
                    Arc::new(queries.plan),
                )?);
            } else if reads_only(condition, self.queries) {
                guards.push(condition.clone());
            } else if let Expr::BinaryExpr(BinaryExpr {
                left,
                op: Operator::Eq,
                right,
            }) = condition
                && let Some(key) = self.across(left, right)
            {
                keys.push(key.map(Expr::clone));
            } else {
                rest.push(self.hoist(restate(condition.clone())?, &mut queries.columns)?);
            }
        }
        // As a key, a guard leaves a query that fails it unmatched. It may keep the other keys from failing too.
        if let Some(guard) = conjunction(guards) {
            for [key, _] in keys
                .iter_mut()
                .filter(|[key, _]| key.try_as_col().is_none())
            {
                *key = when(guard.clone(), key.clone()).end()?;
            }
            keys.push([guard, lit(true)]);
        }
        if rest.iter().any(has_subquery) {
            return Ok(None);
        }
        Ok(Some(KnnJoin {
            queries,
            base,
            keys,
            ties,
            condition: conjunction(rest),
            radius_column: None,
            origin,
            rank,
            distance,
        }))
    }

    /// DataFusion cannot see into a search's condition, so its parameters, scalar subqueries and calls
    /// such as `now()` become columns of the queries.
    fn hoist(&self, condition: Expr, columns: &mut Vec<Expr>) -> Result<Expr> {
        let hoist = |expr: Expr| {
            let is_bound_later = match &expr {
                Expr::ScalarFunction(call) => call.args.is_empty(),
                other => matches!(other, Expr::Placeholder(_) | Expr::ScalarSubquery(_)),
            };
            if !is_bound_later {
                return Ok(Transformed::no(expr));
            }
            let name = self.names.next("__knn_value");
            columns.push(expr.alias(&name));
            Ok(Transformed::yes(Expr::Column(Column::new_unqualified(
                name,
            ))))
        };
        condition.transform_up(hoist).data()
    }
}

fn whole(plan: &LogicalPlan, vector: Expr) -> Side {
    Side {
        plan: plan.clone(),
        columns: columns(plan.schema()).collect(),
        vector,
    }
}

pub(super) fn columns(schema: &DFSchema) -> impl Iterator<Item = Expr> + use<> {
    schema.columns().into_iter().map(Expr::Column)
}

/// The lesser and the greater side of an inequality, strict or not.
fn ordered(condition: &Expr) -> Option<[&Expr; 2]> {
    match condition {
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: Operator::Lt | Operator::LtEq,
            right,
        }) => Some([left, right]),
        Expr::BinaryExpr(BinaryExpr {
            left,
            op: Operator::Gt | Operator::GtEq,
            right,
        }) => Some([right, left]),
        _ => None,
    }
}

pub(super) fn reads_only(expr: &Expr, plan: &LogicalPlan) -> bool {
    expr.column_refs()
        .into_iter()
        .all(|column| plan.schema().has_column(column))
}

/// Whether the expression will be a value once its parameters are.
pub(super) fn is_constant(expr: &Expr) -> bool {
    !holds(expr, |part| {
        !matches!(
            part,
            Expr::Literal(..)
                | Expr::Placeholder(_)
                | Expr::Cast(_)
                | Expr::Negative(_)
                | Expr::BinaryExpr(_)
                | Expr::Alias(_)
        )
    })
}

/// Whether the expression means the same in another node, evaluated another number of times.
pub(super) fn is_movable(expr: &Expr) -> bool {
    !expr.is_volatile() && !is_correlated(expr)
}

pub(super) fn is_correlated(expr: &Expr) -> bool {
    holds(expr, |part| {
        subquery(part).is_some_and(|subquery| !subquery.outer_ref_columns.is_empty())
    }) || expr.contains_outer()
}

fn has_subquery(expr: &Expr) -> bool {
    holds(expr, |part| subquery(part).is_some())
}

fn subquery(expr: &Expr) -> Option<&Subquery> {
    match expr {
        Expr::ScalarSubquery(subquery) => Some(subquery),
        Expr::Exists(exists) => Some(&exists.subquery),
        Expr::InSubquery(within) => Some(&within.subquery),
        Expr::SetComparison(comparison) => Some(&comparison.subquery),
        _ => None,
    }
}

fn holds(expr: &Expr, is_it: impl Fn(&Expr) -> bool) -> bool {
    expr.exists(|part| Ok(is_it(part))).unwrap_or(true)
}
