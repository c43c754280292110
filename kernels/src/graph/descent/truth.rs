//! The true neighbours of a sample, which tell the recall of the lists and the precision that they need.

use super::SHORT;
use super::seeds::sample;
use crate::Result;
use crate::device::Job;
use crate::distance::Metric;
use crate::graph::scan::Subset;
use crate::neighbors::{Frame, Match, Precision, Rows, Search};

/// The estimate's standard error is then about 0.003 at a recall of 0.95.
const SAMPLE_ROWS: usize = 1024;

pub(super) struct Truth {
    /// Each sampled row's number, and its k nearest others.
    pub lists: Vec<(u32, Vec<Match>)>,
}

impl Truth {
    /// `rows` are more than k, and `sources` are among them.
    pub fn find(
        job: &Job,
        search: &Search,
        sources: &Subset<'_>,
        rows: &Subset<'_>,
    ) -> Result<Self> {
        let search = Search {
            radius: f64::INFINITY,
            precision: Precision::Auto,
            ..*search
        };
        // A centre has an easier time than other rows, so the sample starts past the centres.
        let (sample, mut lists) = (sample(sources, SAMPLE_ROWS, sources.len() / 2), Vec::new());
        sample.scan(job, &search, rows, &mut |found| {
            lists.extend((found.iter()).map(|list| (list.source as u32, list.others.to_vec())));
            Ok(())
        })?;
        Ok(Self { lists })
    }

    /// The share of the true neighbours, or of rows as near, that the sample's lists hold.
    pub fn recall(&self, counts: &[u32], matches: &[Match]) -> f64 {
        let k = matches.len() / self.lists.len();
        let lists = matches.chunks(k).zip(counts);
        let hits = lists.zip(&self.lists).map(|((list, &count), (_, truth))| {
            let last = truth[k - 1].distance;
            let is_hit = |found: &&Match| found.distance <= last + 1e-12 * last.abs();
            (list.iter().filter(is_hit).count()) * usize::from(count != SHORT)
        });
        hits.sum::<usize>() as f64 / matches.len() as f64
    }

    /// The share of rows whose neighbours half precision may not tell apart.
    pub fn share_blurred(&self, metric: Metric, frame: &Frame, rows: &Rows<'_>) -> f64 {
        let blurred = (self.lists.iter())
            .filter(|(source, list)| frame.blurs(metric, rows.row(*source as usize), list));
        blurred.count() as f64 / self.lists.len() as f64
    }
}
