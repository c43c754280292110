//! What an estimate must satisfy, judged from the sorted values.

use std::f64::consts::PI;

use rayon::slice::ParallelSliceMut;

use crate::suite::Result;

pub const DEFAULT_CENTROIDS: usize = 500;

/// Both ends, every thousandth of each tail's last hundredth, and the hundredths between.
pub fn fractions() -> Vec<f64> {
    let thousandths = (0..=1000).filter(|i| i % 10 == 0 || !(10..=990).contains(i));
    thousandths.map(|i| f64::from(i) / 1000.0).collect()
}

/// All the finite values of one group.
pub struct Exact {
    sorted: Vec<f64>,
    distinct: usize,
}

impl Exact {
    pub fn new(mut values: Vec<f64>) -> Self {
        values.par_sort_unstable_by(f64::total_cmp);
        let distinct = values.chunk_by(|a, b| a == b).count();
        Self {
            sorted: values,
            distinct,
        }
    }

    /// NumPy's `linear` quantile.
    pub fn quantile(&self, p: f64) -> f64 {
        let h = p * (self.sorted.len() - 1) as f64;
        let (low, high) = (
            self.sorted[h.floor() as usize],
            self.sorted[h.ceil() as usize],
        );
        low + h.fract() * (high - low)
    }

    /// The distance from `p` to [count(< value), count(<= value)] / n.
    pub fn rank_error(&self, p: f64, value: f64) -> f64 {
        let n = self.sorted.len() as f64;
        let below = self.sorted.partition_point(|&x| x < value) as f64 / n;
        let up_to = self.sorted.partition_point(|&x| x <= value) as f64 / n;
        (below - p).max(p - up_to).max(0.0)
    }

    /// Checks estimates at rising `fractions`. `step` gives the gap, near a value, between those that
    /// the result's type can hold: an exact answer that interpolates may be off by so much.
    pub fn check(
        &self,
        fractions: &[f64],
        estimates: &[f64],
        centroids: usize,
        step: fn(f64) -> f64,
    ) -> Result {
        assert_eq!(fractions.len(), estimates.len());
        if !estimates.is_sorted() {
            return Err(format!("estimates fall as p rises: {estimates:?}").into());
        }
        let (n, c) = (self.sorted.len() as f64, centroids as f64);
        let range = self.quantile(0.0)..=self.quantile(1.0);
        for (&p, &estimate) in fractions.iter().zip(estimates) {
            let exact = self.quantile(p);
            let bound = 1.5 * PI * (p * (1.0 - p)).sqrt() / c + 4.0 / (c * c) + 2.0 / n;
            let error = self.rank_error(p, estimate);
            let right = if p == 0.0 || p == 1.0 {
                estimate == exact
            } else if self.distinct <= centroids {
                // h = p(n - 1) is itself rounded.
                let (low, high) = (self.quantile(p - 1e-15), self.quantile(p + 1e-15));
                (low - step(low)..=high + step(high)).contains(&estimate)
            } else {
                error <= bound
            };
            if !right || !range.contains(&estimate) {
                let distinct = self.distinct;
                return Err(format!(
                    "p = {p} of {n} rows ({distinct} distinct) with {centroids} centroids gave \
                     {estimate:e} for {exact:e}: rank error {error:.6}, bound {bound:.6}"
                )
                .into());
            }
        }
        Ok(())
    }
}

pub fn double_step(value: f64) -> f64 {
    value.abs() * 4.0 * f64::EPSILON
}
