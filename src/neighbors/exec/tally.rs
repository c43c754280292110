//! What `EXPLAIN ANALYZE` says of how a join found its matches.

use datafusion::physical_plan::metrics::{
    Count, ExecutionPlanMetricsSet, MetricBuilder, MetricType, RatioMetrics,
};
use parking_lot::Mutex;

use super::finder::Round;

/// The recall is given in parts of this, as a ratio is of two integers.
const PARTS: usize = 1_000_000;

pub(super) struct Tally {
    pub invalid: Count,
    recall: RatioMetrics,
    /// The queries so far, and the sum of the shares of neighbours that they missed.
    missed: Mutex<(usize, f64)>,
    metrics: ExecutionPlanMetricsSet,
}

impl Tally {
    pub fn new(metrics: &ExecutionPlanMetricsSet) -> Self {
        let summary = || MetricBuilder::new(metrics).with_type(MetricType::Summary);
        let recall = summary().ratio_metrics("estimated_recall", 0);
        recall.set_part(PARTS);
        recall.set_total(PARTS);
        Self {
            invalid: summary().counter("invalid_vectors", 0),
            recall,
            missed: Mutex::default(),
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
        self.recall
            .set_part((PARTS as f64 * (1.0 - *missed / *queries as f64)).round() as usize);
        let name = format!("queries_by_{}", report.algorithm());
        let counter = MetricBuilder::new(&self.metrics).with_type(MetricType::Summary);
        counter.counter(name, 0).add(valid_queries.len());
    }
}
