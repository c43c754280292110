//! What `EXPLAIN ANALYZE` says of how a join found its matches.

use std::collections::HashMap;

use datafusion::physical_plan::metrics::{
    Count, ExecutionPlanMetricsSet, MetricBuilder, MetricType, RatioMetrics,
};
use parking_lot::Mutex;

use super::finder::Round;
use crate::metrics::set_share;

pub(super) struct Tally {
    pub invalid: Count,
    recall: RatioMetrics,
    /// The queries so far, and the sum of the shares of neighbours that they missed.
    missed: Mutex<(usize, f64)>,
    by_algorithm: Mutex<HashMap<&'static str, Count>>,
    metrics: ExecutionPlanMetricsSet,
}

impl Tally {
    pub fn new(metrics: &ExecutionPlanMetricsSet) -> Self {
        let summary = || MetricBuilder::new(metrics).with_type(MetricType::Summary);
        let recall = summary().ratio_metrics("estimated_recall", 0);
        set_share(&recall, 1.0);
        Self {
            invalid: summary().counter("invalid_vectors", 0),
            recall,
            missed: Mutex::default(),
            by_algorithm: Mutex::default(),
            metrics: metrics.clone(),
        }
    }

    pub fn add(&self, round: &Round, is_first: bool) {
        self.invalid.add(round.invalid_rows);
        if !is_first {
            return;
        }
        let Round {
            valid_queries,
            report,
            ..
        } = round;
        self.invalid
            .add(valid_queries.iter().filter(|valid| !**valid).count());
        let (queries, missed) = &mut *self.missed.lock();
        *queries += valid_queries.len();
        *missed += report.missed * valid_queries.len() as f64;
        set_share(&self.recall, 1.0 - *missed / *queries as f64);
        let counter = || {
            let summary = MetricBuilder::new(&self.metrics).with_type(MetricType::Summary);
            summary.counter(format!("queries_by_{}", report.algorithm()), 0)
        };
        let mut counters = self.by_algorithm.lock();
        (counters.entry(report.algorithm()).or_insert_with(counter)).add(valid_queries.len());
    }
}
