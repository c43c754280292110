//! The control flow of a walk, for both devices: building the graph, calibrating it, and sizing lists.

use super::links::{MOST_COLUMNS, columns_of};
use super::sizes::{MOST_STEPS, Size};
use super::{Graph, Links, Sizes, Walk};
use crate::Result;
use crate::device::Job;
use crate::index::calibration::{ERRORS, LADDER, TOLERANCE, sample_size};
use crate::index::plan::{LARGE_BATCH, Searching};
use crate::index::sampling::side_by_side;
use crate::index::{Algorithm, Found, Index, Queries, Report, Request};
use crate::neighbors::{Rows, Search};
use crate::primitives::Shuffle;

/// A longer list is left to the exact search, which is far quicker by then.
const MOST_SIZE: usize = 1 << 16;
/// The rows that stand in for queries. Lists of over 256 are tried on fewer, as they cost more.
const SAMPLE_ROWS: usize = 1024;
const SAMPLE_ENTRIES: usize = 256 * SAMPLE_ROWS;
const LEAST_SAMPLE_ROWS: usize = 128;
/// Calibration ends at this recall.
const ENOUGH: f32 = 0.999;

impl Index {
    /// Builds the graph, unless there is one or the rows were not clustered.
    pub(in crate::index) fn build_graph(&self, job: &Job, rows: &Rows<'_>) -> Result<()> {
        if self.graph.get().is_some()
            || !self.has_clusters()
            || self.layout.rows.len() >= MOST_COLUMNS
        {
            return Ok(());
        }
        // As for loading, a thread of the pool must not wait.
        let _linking = rayon::current_thread_index()
            .is_none()
            .then(|| self.linking.lock());
        if self.graph.get().is_none() {
            let links = Links::build(job, self, rows)?;
            let sizes = self.calibrate_walk(job, rows, &links)?;
            self.graph.get_or_init(|| Graph { links, sizes });
        }
        Ok(())
    }

    /// Each sampled row is hidden from its own walk, or its links would lead straight to its neighbours.
    fn calibrate_walk(&self, job: &Job, rows: &Rows<'_>, links: &Links) -> Result<Sizes> {
        let (valid, most_k) = (self.valid.to_vec(), sample_size(self.valid.len()).1);
        let (shuffle, columns) = (
            Shuffle::new(0..valid.len()),
            columns_of(&self.layout, rows.len()),
        );
        let selves =
            Vec::from_iter((0..SAMPLE_ROWS.min(valid.len())).map(|step| valid[shuffle.at(step)]));
        let hidden = Vec::from_iter(selves.iter().map(|&row| columns[row as usize]));
        let order = rows.origins(selves.iter().map(|&row| row as usize));
        let sample = |len: usize| Queries {
            rows: rows.clone().ordered(&order[..len]),
            selves: Some(&selves[..len]),
        };
        let request = Request {
            search: Search::nearest(self.metric, most_k + 1),
            recall: 1.0,
            algorithm: Algorithm::Exact,
        };
        self.on_a_device(job, rows, &request, None, selves.len(), |searching| {
            let all = sample(selves.len());
            let truth = searching.without_copies(&all, &searching.exact(&all)?)?;
            let mut recalls = Vec::new();
            for size in (0..MOST_STEPS).map(Sizes::at) {
                let (k, len) = (
                    size.min(most_k),
                    (SAMPLE_ENTRIES / size)
                        .max(LEAST_SAMPLE_ROWS)
                        .min(selves.len()),
                );
                let walk = Walk {
                    links,
                    size,
                    window: window(k).min(size),
                    hidden: Some(&hidden[..len]),
                    is_urgent: false,
                };
                let searching = Searching {
                    request: request.with_k(k),
                    ..searching.clone()
                };
                let (found, _) = searching.load(&sample(len))?.walk(&walk)?;
                let found = searching.without_copies(&all, &found)?;
                let recall = LADDER.map(|rung| {
                    if rung <= k {
                        recall(&found, &truth, rung).0 as f32
                    } else {
                        0.0
                    }
                });
                recalls.push(recall);
                let is_enough = (LADDER.iter().zip(recall))
                    .all(|(&rung, recall)| rung > most_k || recall >= ENOUGH);
                if is_enough || size >= valid.len() {
                    break;
                }
            }
            Ok(Sizes { recalls })
        })
    }
}

impl Searching<'_> {
    /// The answer by a walk, if that was asked for or is quickest, and can reach the recall.
    pub(in crate::index) fn answer_by_walk(&self, queries: &Queries<'_>) -> Result<Option<Found>> {
        let count = queries.rows.len();
        let Some((links, mut size)) = self
            .expected_size()
            .filter(|(_, size)| self.walks(count, size.columns))
        else {
            return Ok(None);
        };
        let loaded = if count >= LARGE_BATCH {
            // The sample is searched while the batch crosses the bus.
            let (calibrated, loaded) = side_by_side(
                || self.calibrate_walk(queries, links, size),
                || self.load(queries),
            );
            match calibrated?.filter(|size| self.walks(count, size.columns)) {
                Some(calibrated) => size = calibrated,
                None => return Ok(None),
            }
            loaded
        } else {
            self.load(queries)
        };
        let walk = Walk {
            is_urgent: self.resident.is_some() && count < LARGE_BATCH,
            ..self.walk(links, size.columns)
        };
        let (mut found, short) = loaded?.walk(&walk)?;
        found.report = Report {
            by_walk: count - short.len(),
            by_exact: short.len(),
            missed: 1.0 - size.recall,
            ..Report::default()
        };
        self.redo_exactly(queries, &mut found, &short)?;
        Ok(Some(found))
    }

    /// The size that the rows' own calibration gives. `None` if no walk is allowed.
    fn expected_size(&self) -> Option<(&Links, Size)> {
        let Request {
            recall, algorithm, ..
        } = self.request;
        let is_allowed = matches!(algorithm, Algorithm::Auto | Algorithm::Cagra) && recall < 1.0;
        let graph = self.index.graph.get().filter(|_| is_allowed)?;
        let mut size = graph.sizes.for_recall(self.reach(), recall)?;
        size.columns = size.columns.max(self.reach()).min(self.index.valid.len());
        (size.columns <= MOST_SIZE).then_some((&graph.links, size))
    }

    /// How many of a query's nearest rows must be found. A walk ignores the filter, and the eligible rows
    /// among those are found with the recall of them all. If they are too few, the search is exact.
    fn reach(&self) -> usize {
        match self.filter {
            Some(_) => self.surplus().min(self.index.valid.len()),
            None => self.request.search.k,
        }
    }

    /// Where tensor cores or a CPU's products score the lists, scanning them is quicker than any walk.
    fn walks(&self, queries: usize, size: usize) -> bool {
        let pays = || self.walk_seconds(queries, size) < self.seconds(queries, &self.rates());
        self.request.algorithm == Algorithm::Cagra || (!self.request.search.is_product() && pays())
    }

    /// Roughly, from an H100 and from one Xeon core. A walk meets about ten columns for each that it keeps.
    fn walk_seconds(&self, queries: usize, size: usize) -> f64 {
        let (met, dim) = (400.0 + 10.0 * size as f64, self.index.dim);
        let bytes = (dim * self.rows.element().size()) as f64;
        if self.resident.is_some() {
            return 1.2e-4 + met * (1e-10 + 8e-13 * bytes) * queries.max(32) as f64;
        }
        let turns = queries.div_ceil(rayon::current_num_threads()) as f64;
        turns * met * 1e-9 * (40.0 + 0.1 * bytes + self.index.metric.cpu_nanos(dim))
    }

    fn walk<'l>(&self, links: &'l Links, size: usize) -> Walk<'l> {
        Walk {
            links,
            size,
            window: self.reach().max(window(self.request.search.k)).min(size),
            hidden: None,
            is_urgent: false,
        }
    }

    /// The size that a sample of the queries needs, which may be unlike the rows.
    fn calibrate_walk(
        &self,
        queries: &Queries<'_>,
        links: &Links,
        expected: Size,
    ) -> Result<Option<Size>> {
        let (count, k) = (queries.rows.len(), self.request.search.k);
        // With few neighbours each, more queries are needed for the same error.
        let len = count.min((2560 / k).clamp(128, 1024));
        let shuffle = Shuffle::new(0..count);
        let sample = Vec::from_iter((0..len).map(|step| shuffle.at(step)));
        queries.with_subset(&sample, |sample| {
            let mut loaded = self.load(sample)?;
            let (truth, mut columns) = (loaded.exact()?, expected.columns);
            while columns <= MOST_SIZE {
                let (mut found, short) = loaded.walk(&self.walk(links, columns))?;
                let exact =
                    Found::assemble(&vec![true; short.len()], truth.report, |index, matches| {
                        matches.extend(truth.matches(short[index]));
                    });
                found.replace(&short, &exact);
                let (recall, error) = recall(&found, &truth, k);
                if recall - ERRORS * error >= self.request.recall - TOLERANCE
                    || columns >= self.index.valid.len()
                {
                    return Ok(Some(Size { columns, recall }));
                }
                let shortfall = (1.0 - recall) / (1.0 - self.request.recall);
                columns = (columns as f64 * shortfall.sqrt().clamp(1.12, 2.0)).ceil() as usize;
            }
            Ok(None)
        })
    }
}

/// The entries that are measured to find the best k, as rounding may have swapped some.
fn window(k: usize) -> usize {
    k + k / 8 + 16
}

/// The share of each query's k true neighbours, or of rows as near, that were found, and its standard error.
fn recall(found: &Found, truth: &Found, k: usize) -> (f64, f64) {
    let counts = |query: usize| {
        let [found, truth] = [found, truth].map(|answer| {
            let distances = &answer.distances[answer.span(query)];
            &distances[..k.min(distances.len())]
        });
        let last = truth
            .last()
            .map_or(f64::NAN, |last| last + 1e-12 * last.abs());
        (
            found.partition_point(|&distance| distance <= last) as f64,
            truth.len() as f64,
        )
    };
    let counts = Vec::from_iter((0..found.len()).map(counts));
    let total: f64 = counts.iter().map(|count| count.1).sum();
    if total == 0.0 {
        return (1.0, 0.0);
    }
    let recall = counts.iter().map(|count| count.0).sum::<f64>() / total;
    let excess = counts
        .iter()
        .map(|(hits, all)| (hits - recall * all).powi(2));
    (recall, excess.sum::<f64>().sqrt() / total)
}
