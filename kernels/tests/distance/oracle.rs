//! Each metric as its textbook states it, in plain loops that share nothing with the crate.

use datafusion_cuda_kernels::distance::Metric;

/// `None` if a vector is invalid. The values' squares must stay within the range of `f64`.
pub fn distance(metric: Metric, a: &[f64], b: &[f64]) -> Option<f64> {
    if !(is_valid(metric, a) && is_valid(metric, b)) {
        return None;
    }
    let (a, b) = (&standardise(metric, a), &standardise(metric, b));
    let pairs = || a.iter().zip(b).map(|(&x, &y)| (x, y));
    let sum = |term: &dyn Fn(f64, f64) -> f64| pairs().map(|(x, y)| term(x, y)).sum::<f64>();
    let count = |test: fn(f64, f64) -> bool| pairs().filter(|&(x, y)| test(x, y)).count() as f64;
    let ratio = |x: f64, y: f64| if x == 0.0 { 0.0 } else { x / y };
    let entropy = |x: f64, y: f64| if x == 0.0 { 0.0 } else { x * (x / y).ln() };
    let largest = || pairs().map(|(x, y)| (x - y).abs()).fold(0.0, f64::max);
    let both = || count(|x, y| x != 0.0 && y != 0.0);
    let one = || count(|x, y| (x != 0.0) != (y != 0.0));
    let dim = a.len() as f64;
    Some(match metric {
        Metric::L2 => sum(&|x, y| (x - y).powi(2)).sqrt(),
        Metric::SquaredL2 => sum(&|x, y| (x - y).powi(2)),
        Metric::L1 => sum(&|x, y| (x - y).abs()),
        Metric::Chebyshev => largest(),
        Metric::Minkowski(order) => {
            let (p, scale) = (order.get(), largest());
            scale * sum(&|x, y| ratio((x - y).abs(), scale).powf(p)).powf(1.0 / p)
        }
        Metric::Canberra => sum(&|x, y| ratio((x - y).abs(), x.abs() + y.abs())),
        Metric::Hellinger => (sum(&|x, y| (x.sqrt() - y.sqrt()).powi(2)) / 2.0).sqrt(),
        Metric::Cosine | Metric::Correlation => 1.0 - sum(&|x, y| x * y) / (length(a) * length(b)),
        Metric::JensenShannon => {
            let both_ways = sum(&|x, y| entropy(x, (x + y) / 2.0) + entropy(y, (x + y) / 2.0));
            (both_ways / 2.0).max(0.0).sqrt()
        }
        Metric::Kl => sum(&entropy),
        Metric::BrayCurtis => ratio(sum(&|x, y| (x - y).abs()), sum(&|x, y| (x + y).abs())),
        Metric::Hamming => count(|x, y| x != y) / dim,
        Metric::Jaccard => ratio(one(), both() + one()),
        Metric::Dice => ratio(one(), 2.0 * both() + one()),
        Metric::RussellRao => (dim - both()) / dim,
        // Vincenty's form, which is well conditioned at every distance.
        Metric::Haversine => {
            let (east, (sin_a, cos_a), (sin_b, cos_b)) =
                (b[1] - a[1], a[0].sin_cos(), b[0].sin_cos());
            let across = (cos_b * east.sin()).hypot(cos_a * sin_b - sin_a * cos_b * east.cos());
            across.atan2(sin_a * sin_b + cos_a * cos_b * east.cos())
        }
        Metric::BitHamming => sum(&|x, y| (x as u8 ^ y as u8).count_ones().into()),
        Metric::Dot => -sum(&|x, y| x * y),
    })
}

pub fn length(x: &[f64]) -> f64 {
    x.iter().map(|x| x * x).sum::<f64>().sqrt()
}

pub fn is_distribution(metric: Metric) -> bool {
    matches!(
        metric,
        Metric::Hellinger | Metric::JensenShannon | Metric::Kl
    )
}

pub fn is_valid(metric: Metric, x: &[f64]) -> bool {
    let defined = match metric {
        Metric::Cosine => x.iter().any(|&value| value != 0.0),
        Metric::Correlation => x.iter().any(|&value| value != x[0]),
        _ if is_distribution(metric) => {
            x.iter().all(|&value| value >= 0.0) && x.iter().any(|&value| value > 0.0)
        }
        _ => true,
    };
    defined && !x.is_empty() && x.iter().all(|value| value.is_finite())
}

fn standardise(metric: Metric, x: &[f64]) -> Vec<f64> {
    let total: f64 = x.iter().sum();
    let map = |&value: &f64| match metric {
        Metric::Correlation => value - total / x.len() as f64,
        _ if is_distribution(metric) => value / total,
        _ => value,
    };
    x.iter().map(map).collect()
}
