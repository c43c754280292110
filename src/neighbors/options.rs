//! The options that every search takes, and how a plan shows them.

use std::fmt;

use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::lit;
use datafusion::physical_plan::DisplayFormatType;
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::index::{Algorithm, Request};
use datafusion_cuda_kernels::neighbors::{Precision, Search};

use crate::planner::Options;

const DEFAULT_K: usize = 10;
/// The recall of an approximate search, unless one is given.
pub(crate) const DEFAULT_RECALL: f64 = 0.95;

/// The search that a call of `function` asks for.
pub(crate) fn search(function: &str, options: &Options) -> Result<Search> {
    let (metric, radius) = (options.metric()?, options.float("radius")?);
    let k = match options.integer("k")? {
        Some(k) if k < 1 => return plan_err!("{function} needs a k of 1 or more, but k is {k}"),
        Some(k) => k as usize,
        None if radius.is_none() => DEFAULT_K,
        None => usize::MAX,
    };
    if radius.is_some_and(f64::is_nan) {
        return plan_err!("{function} needs a number as radius, but it is NaN");
    }
    let precisions = [
        ("auto", Precision::Auto),
        ("fp16", Precision::Half),
        ("fp32", Precision::Single),
    ];
    Ok(Search {
        radius: radius.unwrap_or(f64::INFINITY),
        precision: choice(function, options, "precision", &precisions)?,
        ..Search::nearest(metric, k)
    })
}

/// The search, and how it may be made. `approximate` is whether the function is so by default.
pub(crate) fn request(function: &str, options: &Options, approximate: bool) -> Result<Request> {
    let algorithms = Algorithm::ALL.map(|algorithm| (algorithm.name(), algorithm));
    let algorithm = choice(function, options, "algorithm", &algorithms)?;
    let is_approximate = approximate || algorithm != Algorithm::Auto;
    let recall =
        recall(function, options)?.unwrap_or(if is_approximate { DEFAULT_RECALL } else { 1.0 });
    Ok(resolved(search(function, options)?, recall, algorithm))
}

/// A request that is `Exact` just if its answer must be.
pub(super) fn resolved(search: Search, recall: f64, algorithm: Algorithm) -> Request {
    let (recall, algorithm) = match (recall, algorithm) {
        (1.0, Algorithm::Auto) | (_, Algorithm::Exact) => (1.0, Algorithm::Exact),
        other => other,
    };
    Request {
        search,
        recall,
        algorithm,
    }
}

/// The options with this metric, unless they name one.
pub(crate) fn with_metric(options: Options, metric: Metric) -> Options {
    let options = match metric.p() {
        Some(p) if !options.has("metric") => options.or("p", lit(p)),
        _ => options,
    };
    options.or("metric", lit(metric.name()))
}

pub(crate) fn recall(function: &str, options: &Options) -> Result<Option<f64>> {
    match options.float("recall")? {
        Some(recall) if !(recall > 0.0 && recall <= 1.0) => {
            plan_err!("{function} needs a recall above 0 and at most 1, but recall is {recall}")
        }
        recall => Ok(recall),
    }
}

/// The one of two or more `choices` that `option` names. The first is the default.
pub(crate) fn choice<T: Copy>(
    function: &str,
    options: &Options,
    option: &str,
    choices: &[(&str, T)],
) -> Result<T> {
    let Some(given) = options.text(option)?.map(|name| name.to_lowercase()) else {
        return Ok(choices[0].1);
    };
    if let Some(&(_, chosen)) = choices.iter().find(|(name, _)| *name == given) {
        return Ok(chosen);
    }
    let mut names: Vec<_> = choices
        .iter()
        .map(|(name, _)| format!("'{name}'"))
        .collect();
    let last = names.pop().unwrap_or_default();
    plan_err!(
        "{function} has no {option} '{given}': use {} or {last}",
        names.join(", ")
    )
}

/// What `EXPLAIN` says of a search whose partitions have this many keys.
pub(crate) fn describe(search: &Search, keys: usize) -> impl Iterator<Item = String> {
    let items = [
        Some(format!("metric={}", search.metric)),
        (search.k < usize::MAX).then(|| format!("k={}", search.k)),
        (search.radius < f64::INFINITY).then(|| format!("radius={}", search.radius)),
        (search.precision == Precision::Half).then(|| "precision=fp16".into()),
        (search.precision == Precision::Single).then(|| "precision=fp32".into()),
        (keys > 0).then(|| format!("keys={keys}")),
    ];
    items.into_iter().flatten()
}

pub(crate) fn show(
    operator: &str,
    items: &[String],
    format: DisplayFormatType,
    f: &mut fmt::Formatter,
) -> fmt::Result {
    match format {
        DisplayFormatType::TreeRender => f.write_str(&items.join("\n")),
        _ => write!(f, "{operator}: {}", items.join(", ")),
    }
}
