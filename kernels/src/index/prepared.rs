//! All that is derived from a set of rows, and its forms on each device.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::calibration::{Calibration, sample_size};
use super::clusters::{Clusters, count_for, image_metric};
use super::cost::{Rates, build_seconds, upload_seconds};
use super::filter::RowSet;
use super::gpu::{self, Resident};
use super::kmeans::Kmeans;
use super::layout::Layout;
use super::plan::{Queries, Searching};
use super::pooling::Pool;
use super::walk::Graph;
use super::{Algorithm, Request, cpu};
use crate::Result;
use crate::device::{Job, Kept, Stream};
use crate::distance::Metric;
use crate::neighbors::bound::{Bound, Frame};
use crate::neighbors::{Rows, Search};
use crate::primitives::Shuffle;

/// Fewer rows are clustered only on request: any search of them is quick.
pub(super) const LEAST_ROWS: usize = 8192;

/// Its methods take the rows that it was made from, of which at least one is valid.
pub(crate) struct Index {
    pub(super) metric: Metric,
    pub(super) dim: usize,
    pub(super) valid: RowSet,
    pub(super) frame: Frame,
    pub(super) clusters: Option<Clusters>,
    pub(super) calibration: Option<Calibration>,
    pub(super) layout: Layout,
    pub(super) graph: OnceLock<Graph>,
    pub(super) linking: Mutex<()>,
    /// The blocks that walk for each query, or zero to choose.
    pub(super) walk_blocks: AtomicUsize,
    pub(super) resident: Kept<Resident>,
    /// After an eviction, the nanoseconds that the GPU must seem to save before the rows are sent again.
    debt: AtomicU64,
    pub(super) cpu_columns: OnceLock<cpu::Panels>,
    pub(super) cpu_centres: OnceLock<cpu::Panels>,
    pub(super) pool: Pool,
    loading: Mutex<()>,
}

/// The length of the valid rows, and which they are, unless there are none.
pub(super) fn survey(metric: Metric, rows: &Rows<'_>) -> Result<Option<(usize, RowSet)>> {
    Search::nearest(metric, 1).check(rows.len())?;
    let with_flags = |dim| Ok((dim, RowSet::from_flags(&rows.validate(metric, Some(dim))?)));
    rows.valid_length(metric)?.map(with_flags).transpose()
}

impl Index {
    /// Clusters the rows, if `algorithm` calls for it. It is `None` if no row is valid.
    pub fn build(
        job: &Job,
        rows: &Rows<'_>,
        metric: Metric,
        algorithm: Algorithm,
    ) -> Result<Option<Self>> {
        let metric = metric.simplest();
        let cluster = |(dim, valid)| Self::cluster(job, rows, metric, algorithm, dim, valid);
        survey(metric, rows)?.map(cluster).transpose()
    }

    /// As [`Self::build`], for rows that are known to be valid.
    pub fn of_valid_rows(
        job: &Job,
        rows: &Rows<'_>,
        metric: Metric,
        algorithm: Algorithm,
    ) -> Result<Option<Self>> {
        let cluster = || {
            Self::cluster(
                job,
                rows,
                metric,
                algorithm,
                rows.row(0).len(),
                RowSet::all(rows.len()),
            )
        };
        (!rows.is_empty()).then(cluster).transpose()
    }

    fn cluster(
        job: &Job,
        rows: &Rows<'_>,
        metric: Metric,
        algorithm: Algorithm,
        dim: usize,
        valid: RowSet,
    ) -> Result<Self> {
        // Columns are numbered as rows are, and include the padding of the lists.
        Search::nearest(metric, 1).check(rows.len() + rows.len() / 64)?;
        let frame = Frame::fit(image_metric(metric), rows, 0..rows.len(), dim);
        let kmeans = Kmeans {
            rows: &valid.to_vec(),
            clusters: count_for(valid.len()),
            held_out: sample_size(valid.len()).0,
        };
        let is_wanted = match algorithm {
            Algorithm::Auto => valid.len() >= LEAST_ROWS,
            Algorithm::Exact => false,
            Algorithm::Ivf | Algorithm::Cagra => kmeans.clusters >= 2,
        };
        if !is_wanted {
            return Ok(Self::new(metric, valid, frame, None));
        }

        let search = Search::nearest(metric, 1);
        let [on_cpu, on_gpu] =
            [Rates::cpu, Rates::gpu].map(|rates| build_seconds(&rates(&search, dim), valid.len()));
        let mut trained = None;
        if let Some(stream) = job.place(Duration::from_secs_f64((on_cpu - on_gpu).max(0.0)))? {
            trained = job.or_cpu(gpu::train(&stream, metric, &frame, rows, kmeans))?;
        }
        let (trained, raw) = match trained {
            Some(done) => done,
            None => (cpu::train(job, &frame, rows, kmeans)?, None),
        };
        let clusters = Clusters::new(metric, dim, &trained, kmeans.rows, rows.len());
        let index = Self::new(metric, valid, frame, Some(clusters));
        if let Some(raw) = raw
            && let Some(resident) = job.or_cpu(Resident::new(&index, rows.element(), raw))?
        {
            index.keep(job, resident);
        }
        Ok(index)
    }

    pub(super) fn new(
        metric: Metric,
        valid: RowSet,
        frame: Frame,
        clusters: Option<Clusters>,
    ) -> Self {
        Self {
            layout: match &clusters {
                Some(clusters) => Layout::of_homes(&clusters.homes, clusters.len()),
                None => Layout::shuffled(&valid.to_vec()),
            },
            dim: frame.centre.len(),
            metric,
            valid,
            frame,
            clusters,
            calibration: None,
            graph: OnceLock::new(),
            linking: Mutex::new(()),
            walk_blocks: AtomicUsize::new(0),
            resident: Kept::default(),
            debt: AtomicU64::new(0),
            cpu_columns: OnceLock::new(),
            cpu_centres: OnceLock::new(),
            pool: Pool::default(),
            loading: Mutex::new(()),
        }
    }

    /// Learns the depths that small batches need, from rows that k-means did not see.
    pub(super) fn calibrate(&mut self, job: &Job, rows: &Rows<'_>) -> Result<()> {
        let Some(clusters) = &self.clusters else {
            return Ok(());
        };
        let (valid, (samples, k)) = (self.valid.to_vec(), sample_size(self.valid.len()));
        let shuffle = Shuffle::new(0..valid.len());
        let selves = Vec::from_iter((0..samples).map(|step| valid[shuffle.at(step)]));
        let order = rows.origins(selves.iter().map(|&row| row as usize));
        let queries = Queries {
            rows: rows.clone().ordered(&order),
            selves: Some(&selves),
        };
        let request = Request {
            search: Search::nearest(self.metric, k + 1),
            recall: 1.0,
            algorithm: Algorithm::Exact,
        };
        let ranks = self.on_a_device(
            job,
            rows,
            &request,
            None,
            samples,
            |searching: &Searching<'_>| {
                searching.true_ranks(&queries, |found| searching.without_copies(&queries, &found))
            },
        )?;
        self.calibration = Some(Calibration::new(&ranks, k, clusters.len()));
        Ok(())
    }

    /// Whether the rows were clustered.
    pub fn has_clusters(&self) -> bool {
        self.clusters.is_some()
    }

    pub(super) fn bound(&self) -> Bound {
        Bound::half(&self.frame)
    }

    /// Whether a search that would be `saving` quicker on the GPU should send the rows there. Without the
    /// wait, two indexes that do not fit together would be sent again for every query.
    pub(super) fn is_worth_sending(&self, saving: Duration) -> bool {
        let nanos = saving.as_nanos() as u64;
        let pay = |debt: u64| Some(debt.saturating_sub(nanos));
        self.debt
            .fetch_update(Relaxed, Relaxed, pay)
            .is_ok_and(|debt| debt <= nanos)
    }

    /// The rows on the GPU, unless they do not fit there.
    pub(super) fn make_resident(
        &self,
        stream: &Stream,
        rows: &Rows<'_>,
    ) -> Result<Option<Arc<Resident>>> {
        let _loading = self.lock_loading();
        if let Some(resident) = self.resident.get() {
            return Ok(Some(resident));
        }
        let Some(raw) = gpu::upload_if_fits(stream, rows, self.dim)? else {
            return Ok(None);
        };
        Ok(Some(self.keep(
            stream.job(),
            Resident::new(self, rows.element(), raw)?,
        )))
    }

    fn keep(&self, job: &Job, resident: Resident) -> Arc<Resident> {
        let bytes = resident.bytes();
        self.debt
            .store((upload_seconds(bytes) * 1e9) as u64, Relaxed);
        self.resident.put(resident, bytes, job.budget())
    }

    /// Lets one thread load while the others wait. A thread of the pool must not wait, as it may have taken
    /// this work on in the middle of loading.
    pub(super) fn lock_loading(&self) -> Option<MutexGuard<'_, ()>> {
        rayon::current_thread_index()
            .is_none()
            .then(|| self.loading.lock())
    }

    /// What is held on the host.
    pub(super) fn host_bytes(&self) -> usize {
        let clusters = self
            .clusters
            .iter()
            .map(|own| 2 * own.centres.len() + 4 * own.homes.len());
        let panels = [&self.cpu_columns, &self.cpu_centres]
            .into_iter()
            .filter_map(OnceLock::get);
        4 * self.layout.rows.len()
            + 8 * self.valid.words.len()
            + clusters
                .chain(panels.map(cpu::Panels::bytes))
                .sum::<usize>()
    }
}
