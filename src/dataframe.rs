//! The table functions as methods of DataFusion's `DataFrame`.

use std::collections::BTreeMap;

use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Literal, lit};
use datafusion::prelude::DataFrame;

use crate::distance::pairwise::PairwiseDistances;
use crate::graph::functions::Function;
use crate::neighbors::ann_search::AnnSearchFunction;
use crate::neighbors::knn_join::KnnJoinFunction;
use crate::planner::{Argument, Call, TableFunction};

/// Joins, graphs and searches on a [`DataFrame`] whose session has the extension.
///
/// Each method plans what the SQL function of its name does, with `self` as the first relation.
pub trait DataFrameExt: Sized {
    /// Pairs each row with its nearest rows of `base`. The result has the columns `query_<name>`,
    /// `match_<name>`, `rank` and `distance`.
    fn knn_join(
        self,
        query_vec: Expr,
        base: Self,
        base_vec: Expr,
        options: NeighborOptions,
    ) -> Result<Self>;

    /// The rows that are nearest to one `query`, such as a [`vector`](crate::expr_fn::vector), with `rank` and
    /// `distance`. It is fastest on an index, which may be filtered first.
    fn ann_search(self, vec: Expr, query: Expr, options: NeighborOptions) -> Result<Self>;

    /// Joins each row to its nearest other rows, as `src`, `dst`, `rank` and `distance`.
    fn knn_graph(self, vec: Expr, id: Expr, options: NeighborOptions) -> Result<Self>;

    /// Groups the rows that are linked by a chain of distances within `radius`, as `id`,
    /// `cluster_id` and `cluster_size`.
    fn near_duplicates(
        self,
        vec: Expr,
        id: Expr,
        radius: f64,
        options: NeighborOptions,
    ) -> Result<Self>;

    /// Adds the column `distances`: a row's distance to every row of `base`, in the order of `base_id`.
    fn pairwise_distances(
        self,
        query_vec: Expr,
        base: Self,
        base_vec: Expr,
        base_id: Expr,
        options: NeighborOptions,
    ) -> Result<Self>;
}

impl DataFrameExt for DataFrame {
    fn knn_join(
        self,
        query_vec: Expr,
        base: Self,
        base_vec: Expr,
        options: NeighborOptions,
    ) -> Result<Self> {
        let rest = vec![query_vec.into(), relation(base), base_vec.into()];
        call(&KnnJoinFunction, self, rest, options)
    }

    fn ann_search(self, vec: Expr, query: Expr, options: NeighborOptions) -> Result<Self> {
        let rest = vec![vec.into(), query.into()];
        call(&AnnSearchFunction, self, rest, options)
    }

    fn knn_graph(self, vec: Expr, id: Expr, options: NeighborOptions) -> Result<Self> {
        let rest = vec![vec.into(), id.into()];
        call(&Function::KnnGraph, self, rest, options)
    }

    fn near_duplicates(
        self,
        vec: Expr,
        id: Expr,
        radius: f64,
        options: NeighborOptions,
    ) -> Result<Self> {
        let (rest, options) = (vec![vec.into(), id.into()], options.with_radius(radius));
        call(&Function::NearDuplicates, self, rest, options)
    }

    fn pairwise_distances(
        self,
        query_vec: Expr,
        base: Self,
        base_vec: Expr,
        base_id: Expr,
        options: NeighborOptions,
    ) -> Result<Self> {
        let (base_vec, base_id) = (base_vec.into(), base_id.into());
        let rest = vec![query_vec.into(), relation(base), base_vec, base_id];
        call(&PairwiseDistances, self, rest, options)
    }
}

fn relation(frame: DataFrame) -> Argument {
    Argument::Relation(Box::new(frame.into_unoptimized_plan()))
}

fn call(
    function: &dyn TableFunction,
    first: DataFrame,
    rest: Vec<Argument>,
    options: NeighborOptions,
) -> Result<DataFrame> {
    let (state, plan) = first.into_parts();
    let unnamed = [Argument::Relation(Box::new(plan))].into_iter().chain(rest);
    let named = options
        .0
        .into_iter()
        .map(|(name, value)| (Some(name), value));
    let arguments = unnamed.map(|value| (None, value)).chain(named);
    let plan = function.plan(&mut Call::new(function, arguments, None)?)?;
    Ok(DataFrame::new(state, plan))
}

/// The named options of a [`DataFrameExt`] method. They have SQL's meanings and defaults, and one
/// that the method does not take is an error.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct NeighborOptions(BTreeMap<String, Argument>);

impl NeighborOptions {
    pub fn new() -> Self {
        Self::default()
    }

    /// Any option by its name in SQL, as in `with("keep_unmatched", lit(true))`. The value may be a
    /// placeholder.
    pub fn with(mut self, name: &str, value: Expr) -> Self {
        self.0.insert(name.to_owned(), value.into());
        self
    }

    /// The most matches for a row.
    pub fn with_k(self, k: usize) -> Self {
        self.with("k", (k as u64).lit())
    }

    /// The greatest distance of a match, inclusive.
    pub fn with_radius(self, radius: f64) -> Self {
        self.with("radius", lit(radius))
    }

    /// The name of a distance function, less `_distance`.
    pub fn with_metric(self, metric: &str) -> Self {
        self.with("metric", lit(metric))
    }

    /// The share of true neighbours wanted.
    pub fn with_recall(self, recall: f64) -> Self {
        self.with("recall", lit(recall))
    }

    /// The base column that breaks ties.
    pub fn with_id(self, id: Expr) -> Self {
        self.with("id", id)
    }

    /// Columns that must be equal in a match.
    pub fn with_partition_by(mut self, keys: impl IntoIterator<Item = Expr>) -> Self {
        let keys = Argument::List(keys.into_iter().map(Argument::from).collect());
        self.0.insert("partition_by".to_owned(), keys);
        self
    }
}
