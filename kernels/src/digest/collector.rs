//! One partition's share of a percentile aggregate.
//!
//! Rows are taken in rounds. After each, the groups with many rows are cut into digests: on the
//! GPU from a thread of its own, while the next round crosses the bus. Where a round ends depends
//! only on this partition's rows, so results do not depend on timing.

use std::ops::RangeInclusive;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::intake::{Incoming, Intake};
use super::spec::add_weight;
use super::store::Store;
use super::{Spec, gpu};
use crate::device::{Gpu, Job, Placement, Stream};
use crate::{Error, Result};

/// Rows in a round. One group's stay in the CPU's cache; the GPU needs more to be kept busy.
const CPU_ROUND: usize = 1 << 17;
const CPU_GROUPED_ROUND: usize = 1 << 20;
const GPU_ROUND: usize = 1 << 23;
const SMALLEST_PIECE: usize = 1 << 14;
/// A group is cut once it has this many rows for each knot, when its digest is a third their size.
/// When device memory is short, it is cut as soon as the digest is no larger.
const ROWS_PER_KNOT: usize = 12;
const FEWEST_ROWS_PER_KNOT: usize = 4;
/// While a partition has seen this many rows they are cut finer, which suits inputs of about a
/// million rows and costs little. Fewer rows have narrow gaps anyway.
const FINE_ROWS: RangeInclusive<usize> = 1 << 15..=1 << 18;
const QUICK_BYTES: usize = 1 << 20;
/// From this many rows in all, the GPU is sooner than the CPU, by about this much a thousand rows.
const GPU_ROWS: usize = 1_000_000;
const SAVING_PER_THOUSAND: Duration = Duration::from_nanos(600);

/// Values to add. None is NULL, and no weight is 0.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    /// The words of each value, as its [`Domain`](super::Domain) has them.
    pub values: &'a [u64],
    /// One for each value, exactly when the [`Spec`] is weighted.
    pub weights: Option<&'a [u64]>,
}

pub struct Collector {
    pub(super) spec: Spec,
    pub(super) job: Job,
    is_grouped: bool,
    /// How many collectors share the job's device memory.
    peers: usize,
    intake: Intake,
    /// Set while rows go to the GPU.
    stream: Option<Stream>,
    may_use_gpu: bool,
    /// Absent while `worker` has it.
    store: Option<Store>,
    worker: Option<JoinHandle<Result<Store>>>,
    /// The size of the store when it was last seen.
    stored_bytes: usize,
    round: usize,
    pub(super) in_round: usize,
    rows_seen: usize,
    pub(super) states_seen: usize,
    pub(super) patience: usize,
    pub(super) groups: usize,
    pub(super) weight: u64,
    /// Groups that arrived finished, and their percentiles.
    pub(super) answered: Vec<u32>,
    pub(super) answers: Vec<u64>,
}

impl Collector {
    /// One of `peers` collectors of a job. Unless `is_grouped`, all rows are in group 0.
    pub fn new(spec: Spec, job: Job, is_grouped: bool, peers: usize) -> Self {
        Self {
            intake: Intake::new(spec.layout()),
            store: Some(Store::new(spec.clone(), job.clone())),
            may_use_gpu: job.placement() != Placement::Cpu,
            spec,
            job,
            is_grouped,
            peers: peers.max(1),
            stream: None,
            worker: None,
            stored_bytes: 0,
            round: if is_grouped {
                CPU_GROUPED_ROUND
            } else {
                CPU_ROUND
            },
            in_round: 0,
            rows_seen: 0,
            states_seen: 0,
            patience: 1,
            groups: usize::from(!is_grouped),
            weight: 0,
            answered: Vec::new(),
            answers: Vec::new(),
        }
    }

    /// Whether [`Self::start_on_gpu`] would block.
    pub fn start_would_block(job: &Job, spec: &Spec, rows: usize) -> bool {
        let is_wanted = match job.placement() {
            Placement::Auto => rows >= GPU_ROWS,
            placement => placement == Placement::Gpu,
        };
        let is_ready = |gpu: &Gpu| {
            gpu::programs(spec.domain, spec.layout())
                .iter()
                .all(|program| gpu.has_loaded(program))
        };
        is_wanted && !Gpu::started().is_some_and(is_ready)
    }

    /// Whether so many rows should go to the GPU. If so it is started and the kernels are loaded,
    /// and each collector should be told to [`use_gpu`](Self::use_gpu).
    pub fn start_on_gpu(job: &Job, spec: &Spec, rows: usize) -> Result<bool> {
        let rows = if rows >= GPU_ROWS { rows } else { 0 };
        let load = |stream: &Stream| {
            stream
                .load(&gpu::programs(spec.domain, spec.layout()))
                .map(|()| true)
        };
        job.run(saving(rows), load, || Ok(false))
    }

    /// Sends the rows from now on to the GPU.
    pub fn use_gpu(&mut self) -> Result<()> {
        let Some(stream) = self.job.or_cpu(self.job.stream())? else {
            self.leave_gpu();
            return Ok(());
        };
        // A round that is filling, one in flight, and the two arrays that sort it.
        let row_bytes = 4 * 8 * self.spec.layout().words() + 2 * 4 * usize::from(self.is_grouped);
        let limits = [self.job.budget().limit(), stream.gpu().budget().limit()];
        let share = limits.into_iter().flatten().min().unwrap_or(usize::MAX) / self.peers;
        self.round = (share / 10 * 9 / row_bytes)
            .clamp(SMALLEST_PIECE, GPU_ROUND)
            .max(self.in_round + 1);
        self.stream = Some(stream);
        Ok(())
    }

    /// Adds rows. A grouped collector needs an id for each, below `groups`.
    pub fn push(&mut self, rows: Rows, ids: &[u32], groups: usize) -> Result<()> {
        let domain = self.spec.domain;
        let len = rows.values.len() / domain.words();
        assert_eq!(
            rows.weights.map(<[u64]>::len),
            self.spec.weighted.then_some(len)
        );
        self.weight = match rows.weights {
            Some(weights) => weights.iter().copied().try_fold(self.weight, add_weight)?,
            None => add_weight(self.weight, len as u64)?,
        };
        self.take_in(len, ids, groups, Incoming::Values(domain, rows))
    }

    /// The memory to charge: what is held on the host, and what the rows on the device would take
    /// here. Without groups the rows are a small fixed buffer that nothing could spill, so only
    /// the digests count.
    pub fn size(&self) -> usize {
        let on_device = self
            .stream
            .as_ref()
            .map_or(0, |_| self.in_round * self.row_bytes());
        let rows = if self.is_grouped {
            self.intake.host_bytes() + on_device
        } else {
            0
        };
        rows + self.stored_bytes + self.answers.capacity() * 8 + self.answered.capacity() * 4
    }

    /// Whether pushing so many rows would have to wait for the GPU.
    pub fn would_wait(&self, rows: usize) -> bool {
        let is_busy = self
            .worker
            .as_ref()
            .is_some_and(|worker| !worker.is_finished());
        is_busy && self.in_round + rows >= self.round
    }

    /// Blocks until the last round is cut.
    pub fn wait(&mut self) -> Result<()> {
        self.take_store().map(|store| self.put_store(store))
    }

    /// After the last rows, does on this thread the CPU's work that [`finish`](Self::finish) could
    /// not share out. It leaves the GPU's alone, and does not wait for it.
    pub fn seal(&mut self) -> Result<()> {
        if self.stream.is_none() && self.worker.is_none() && self.peers > 1 {
            let mut store = self.drain()?;
            let (heavy, rows) = (self.heavy(), store.pieces.rows(&self.spec));
            // One group would otherwise be finished on one thread.
            let heavy = if self.is_grouped { heavy } else { heavy / 3 };
            store.cut_heavy(self.groups, heavy, heavy.max(rows / 16))?;
            self.put_store(store);
        }
        Ok(())
    }

    /// Whether finishing these collectors takes less time than waking a thread to do it.
    pub fn finish_quickly<'a>(mut all: impl Iterator<Item = &'a Self>) -> bool {
        let add = |bytes: usize, next: &Self| {
            let is_on_cpu = next.job.placement() != Placement::Gpu
                && next.stream.is_none()
                && next.worker.is_none();
            is_on_cpu.then(|| bytes + next.size() + next.in_round * 8)
        };
        all.try_fold(0, add)
            .is_some_and(|bytes| bytes <= QUICK_BYTES)
    }

    /// The number of rows from which a group is cut.
    pub(super) fn heavy(&self) -> usize {
        let is_short = self.stream.is_some() && self.round < GPU_ROUND / 2;
        let per_knot = if is_short {
            FEWEST_ROWS_PER_KNOT
        } else {
            ROWS_PER_KNOT
        };
        per_knot * self.patience * self.spec.resolution(0) as usize
    }

    /// The number of rows from which a digest is no larger than they are.
    pub(super) fn lightest_cut(&self) -> usize {
        FEWEST_ROWS_PER_KNOT * self.spec.resolution(0) as usize
    }

    /// The store, with all the rows so far in it.
    pub(super) fn drain(&mut self) -> Result<Store> {
        let pieces = self.intake.take(self.groups)?;
        let mut store = self.take_store()?;
        store.add(pieces, FINE_ROWS.contains(&self.rows_seen));
        self.in_round = 0;
        match self.stream {
            Some(_) if store.stream.is_none() => store.stream = Some(self.job.stream()?),
            None if store.stream.is_some() => store.leave_gpu(),
            _ => {}
        }
        Ok(store)
    }

    pub(super) fn grow(&mut self, groups: usize) -> Result<()> {
        if groups >= u32::MAX as usize {
            return Err(Error::Invalid(format!(
                "one partition cannot hold {groups} groups"
            )));
        }
        self.groups = self.groups.max(groups);
        Ok(())
    }

    pub(super) fn take_in(
        &mut self,
        len: usize,
        ids: &[u32],
        groups: usize,
        incoming: Incoming,
    ) -> Result<()> {
        self.grow(groups)?;
        let ids = if self.is_grouped { &ids[..len] } else { &[] };
        assert!(
            largest(ids) < self.groups.max(1) as u32,
            "a group id is out of range"
        );
        if len > 0
            && self.may_use_gpu
            && self.stream.is_none()
            && self.job.place(Duration::ZERO)?.is_some()
        {
            self.use_gpu()?;
        }
        let mut start = 0;
        while start < len {
            let left = self.round - self.in_round;
            if let Some(stream) = &self.stream {
                let groups = self.is_grouped.then_some(self.groups);
                let rows = (3 * self.rows_seen).max(SMALLEST_PIECE).min(left);
                if !self.intake.open_on_device(stream, groups, rows)? {
                    self.leave_gpu();
                }
            }
            let (wanted, ids) = (left.min(len - start), ids.get(start..).unwrap_or_default());
            let rest = incoming.slice(start..len, self.spec.layout().words());
            let taken = match self.stream {
                Some(_) => self.intake.push_to_device(wanted, ids, rest)?,
                None => self.intake.push_to_host(wanted, ids, self.groups, rest),
            };
            start += taken;
            self.in_round += taken;
            self.rows_seen += taken;
            if self.in_round == self.round {
                self.end_round()?;
            }
        }
        Ok(())
    }

    pub(super) fn end_round(&mut self) -> Result<()> {
        let (groups, heavy, patience) = (self.groups, self.heavy(), self.patience);
        let compact =
            move |mut store: Store| store.compact(groups, heavy, patience).map(|()| store);
        // Waiting here frees a core for the previous round. Letting rounds queue up was 15% slower.
        let store = self.drain()?;
        if store.stream.is_some() {
            self.stored_bytes = self.bytes_of(&store);
            let worker = thread::Builder::new()
                .name("digest".into())
                .spawn(move || compact(store));
            self.worker =
                Some(worker.map_err(|error| Error::Driver(format!("no thread: {error}")))?);
            return Ok(());
        }
        self.put_store(compact(store)?);
        let is_large = self.rows_seen * self.peers >= GPU_ROWS;
        if self.may_use_gpu && is_large && self.job.place(saving(self.round))?.is_some() {
            self.use_gpu()?;
        }
        Ok(())
    }

    fn leave_gpu(&mut self) {
        self.stream = None;
        self.may_use_gpu = false;
    }

    pub(super) fn take_store(&mut self) -> Result<Store> {
        let store = match self.worker.take() {
            Some(worker) => worker.join().map_err(|_| failed())??,
            None => self.store.take().ok_or_else(failed)?,
        };
        if store.overflowed {
            self.leave_gpu();
        }
        Ok(store)
    }

    pub(super) fn put_store(&mut self, store: Store) {
        self.stored_bytes = self.bytes_of(&store);
        self.store = Some(store);
    }

    fn bytes_of(&self, store: &Store) -> usize {
        let pieces = store.pieces.device.iter().filter(|_| self.is_grouped);
        let on_device: usize = pieces.map(|piece| piece.len).sum();
        store.pieces.host_bytes() + store.piles.bytes() + on_device * self.row_bytes()
    }

    fn row_bytes(&self) -> usize {
        8 * self.spec.layout().words() + 4
    }
}

fn failed() -> Error {
    Error::Invalid("an earlier step of this aggregate failed".into())
}

fn saving(rows: usize) -> Duration {
    SAVING_PER_THOUSAND * u32::try_from(rows / 1_000).unwrap_or(u32::MAX)
}

#[multiversion::multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn largest(ids: &[u32]) -> u32 {
    ids.iter().fold(0, |most, &id| most.max(id))
}
