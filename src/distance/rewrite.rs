//! Chooses between DataFusion's three distance functions and ours, as `cuda.rewrite` says.
//!
//! SQL finds ours by name, so that it may use types that DataFusion's refuse, while the DataFrame
//! API gives DataFusion's. The choice is made before types are coerced, so ours get no casts.

use std::sync::{Arc, LazyLock};

use datafusion::common::DFSchema;
use datafusion::common::tree_node::Transformed;
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::functions_nested::{cosine_distance, distance, inner_product};
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::{Expr, ScalarUDF, ScalarUDFImpl};

use super::function::DistanceFunction;
use crate::config::Settings;

/// Each of DataFusion's functions, and ours of the same name.
pub(super) static TWINS: LazyLock<Vec<[Arc<ScalarUDF>; 2]>> = LazyLock::new(|| {
    let stock = [
        distance::array_distance_udf(),
        cosine_distance::cosine_distance_udf(),
        inner_product::inner_product_udf(),
    ];
    let pair = |ours: DistanceFunction| {
        let stock = stock.iter().find(|stock| stock.name() == ours.name())?;
        Some([Arc::clone(stock), Arc::new(ours.into())])
    };
    DistanceFunction::all().filter_map(pair).collect()
});

#[derive(Debug)]
pub(super) struct ChooseFunctions;

impl FunctionRewrite for ChooseFunctions {
    fn name(&self) -> &str {
        "cuda_distance_functions"
    }

    fn rewrite(
        &self,
        mut expr: Expr,
        _: &DFSchema,
        config: &ConfigOptions,
    ) -> Result<Transformed<Expr>> {
        if let Expr::ScalarFunction(call) = &mut expr
            && let Some([stock, ours]) = TWINS.iter().find(|twins| twins.contains(&call.func))
        {
            let chosen = if Settings::of(config)?.rewrite {
                ours
            } else {
                stock
            };
            if call.func != *chosen {
                call.func = Arc::clone(chosen);
                return Ok(Transformed::yes(expr));
            }
        }
        Ok(Transformed::no(expr))
    }
}
