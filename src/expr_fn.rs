//! Builds calls to the extension's functions, for DataFusion's DataFrame API.
//!
//! Each has the name and the arguments of its SQL function, which [`sql_reference`](crate::sql_reference)
//! describes. An argument that SQL may leave out is an `Option`.

use std::sync::{Arc, LazyLock};

use datafusion::common::ScalarValue;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{AggregateUDF, Expr, ScalarUDF, lit};

use crate::SessionStateBuilderExt;

/// A session with our functions and none of DataFusion's.
static OURS: LazyLock<SessionState> =
    LazyLock::new(|| SessionStateBuilder::new().with_cuda().build());

/// Every scalar function of the extension.
pub fn scalar_functions() -> Vec<Arc<ScalarUDF>> {
    let functions = OURS.scalar_functions().iter();
    let named = functions.filter(|(name, function)| *name == function.name());
    named.map(|(_, function)| Arc::clone(function)).collect()
}

/// Every aggregate function of the extension.
pub fn aggregate_functions() -> Vec<Arc<AggregateUDF>> {
    OURS.aggregate_functions().values().cloned().collect()
}

/// A constant vector, such as a search's query.
pub fn vector(values: impl IntoIterator<Item = f32>) -> Expr {
    let values = values.into_iter().map(ScalarValue::from);
    let item = ScalarValue::Float32(None).data_type();
    let list = ScalarValue::new_list_nullable(&values.collect::<Vec<_>>(), &item);
    lit(ScalarValue::List(list))
}

macro_rules! builders {
    ($kind:ident: $($name:ident($($argument:ident),+ $(; $optional:ident)?)),+ $(,)?) => {$(
        #[doc = concat!("A call to the SQL function `", stringify!($name), "`.")]
        pub fn $name($($argument: Expr),+ $(, $optional: Option<Expr>)?) -> Expr {
            let arguments = [$(Some($argument)),+ $(, $optional)?].into_iter().flatten();
            OURS.$kind()[stringify!($name)].call(arguments.collect())
        }
    )+};
}

builders! {
    aggregate_functions:
    approx_percentile(x, p; centroids),
    approx_percentile_weighted(x, weight, p; centroids),
    tdigest(x; centroids),
    tdigest_weighted(x, weight; centroids),
    tdigest_merge(digest),
    gbdt_train(label, features; options),
    gbdt_train_weighted(label, weight, features; options),
}

builders! {
    scalar_functions:
    tdigest_percentile(digest, p),
    tdigest_rank(digest, x),
    tdigest_trimmed_mean(digest, low, high),
    tdigest_count(digest),
    tdigest_to_bytes(digest),
    tdigest_from_bytes(bytes),
    gbdt_predict(model, features),
    gbdt_predict_proba(model, features),
    gbdt_trees(model),
    to_vector(x),
    bit_hamming_distance(a, b),
    bray_curtis_distance(a, b),
    canberra_distance(a, b),
    chebyshev_distance(a, b),
    correlation_distance(a, b),
    cosine_distance(a, b),
    dice_distance(a, b),
    dot_distance(a, b),
    hamming_distance(a, b),
    haversine_distance(a, b),
    hellinger_distance(a, b),
    jaccard_distance(a, b),
    jensen_shannon_distance(a, b),
    kl_distance(a, b),
    l1_distance(a, b),
    l2_distance(a, b),
    minkowski_distance(a, b, p),
    russell_rao_distance(a, b),
    squared_l2_distance(a, b),
}
