//! The rows that are not yet cut, on whichever device holds them, and the digests cut so far.

use super::cut::Cut;
use super::piles::Piles;
use super::{Digest, Spec, cpu, gpu};
use crate::Result;
use crate::device::{Job, Stream};
use crate::primitives::buckets::{self, HostPiece};
use crate::primitives::group::{Counted, DevicePiece};

/// What becomes of one group's rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Task {
    Keep,
    Cut(Cut),
    /// Exact percentiles.
    Answer,
}

/// What becomes of all the groups.
pub(super) struct Plan<'a> {
    pub groups: usize,
    /// From a group and its number of rows.
    pub task: &'a (dyn Fn(usize, usize) -> Task + Sync),
    /// Do nothing unless this many rows would be used up.
    pub worth: usize,
    /// Nothing else is running for this query, so all threads may be used.
    pub is_last: bool,
}

impl Plan<'_> {
    fn is_worthwhile(&self, counts: impl Iterator<Item = usize>) -> bool {
        let used = |&(group, count): &(usize, usize)| (self.task)(group, count) != Task::Keep;
        counts
            .enumerate()
            .filter(used)
            .map(|(_, count)| count)
            .sum::<usize>()
            >= self.worth
    }
}

/// The results of the tasks, each in order of group.
#[derive(Default)]
pub(super) struct Reduced {
    pub digests: Vec<(u32, Digest)>,
    pub answered: Vec<u32>,
    pub answers: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Pieces {
    pub host: Vec<HostPiece>,
    pub device: Vec<DevicePiece>,
}

impl Pieces {
    pub(super) fn absorb(&mut self, other: Self) {
        self.host.extend(other.host);
        self.device.extend(other.device);
    }

    pub(super) fn rows(&self, spec: &Spec) -> usize {
        let words: usize = self.host.iter().map(|piece| piece.words().len()).sum();
        words / spec.layout().words() + self.device.iter().map(|piece| piece.len).sum::<usize>()
    }

    pub(super) fn host_bytes(&self) -> usize {
        self.host.iter().map(HostPiece::heap_bytes).sum()
    }

    pub(super) fn move_to_host(&mut self, spec: &Spec, groups: usize) -> Result<()> {
        for piece in self.device.drain(..) {
            self.host
                .push(piece.download()?.drain_into_piece(spec.layout(), groups));
        }
        Ok(())
    }

    fn move_to_device(&mut self, stream: &Stream, spec: &Spec) -> Result<()> {
        self.device
            .iter_mut()
            .try_for_each(|piece| piece.move_to(stream))?;
        while let Some(piece) = self.host.last() {
            self.device
                .push(DevicePiece::upload(stream, spec.layout(), piece)?);
            self.host.pop();
        }
        // Neighbours of similar length share a launch.
        self.device.sort_by_key(|piece| piece.len);
        Ok(())
    }
}

pub(super) struct Store {
    pub spec: Spec,
    pub job: Job,
    pub pieces: Pieces,
    pub piles: Piles,
    /// Set while the work is on the GPU.
    pub stream: Option<Stream>,
    /// The GPU had no room, so the work stays on the CPU.
    pub overflowed: bool,
    /// Rows are cut straight to the fineness of a higher level.
    is_early: bool,
    /// The number of uncut rows at which cutting is next tried.
    next_try: usize,
}

impl Store {
    pub(super) fn new(spec: Spec, job: Job) -> Self {
        Self {
            spec,
            job,
            pieces: Pieces::default(),
            piles: Piles::default(),
            stream: None,
            overflowed: false,
            is_early: false,
            next_try: 0,
        }
    }

    pub(super) fn add(&mut self, pieces: Pieces, is_early: bool) {
        self.pieces.absorb(pieces);
        self.is_early = is_early;
    }

    /// Cuts the groups with at least `heavy` rows, if they hold most of the rows. Otherwise waits
    /// for twice as many rows, so the tries cost a constant for each row.
    pub(super) fn compact(&mut self, groups: usize, heavy: usize, patience: usize) -> Result<()> {
        let rows = self.pieces.rows(&self.spec);
        if rows >= self.next_try {
            self.cut_heavy(groups, heavy, rows.div_ceil(2))?;
            self.next_try = 2 * self.pieces.rows(&self.spec);
        }
        self.piles.settle(&self.job, &self.spec, patience)
    }

    /// Cuts the groups with at least `heavy` rows, if they hold at least `worth` rows.
    pub(super) fn cut_heavy(&mut self, groups: usize, heavy: usize, worth: usize) -> Result<()> {
        self.cut(groups, heavy, worth, false)
    }

    /// Cuts the groups with at least `heavy` rows, on all threads.
    pub(super) fn cut_last(&mut self, groups: usize, heavy: usize) -> Result<()> {
        self.cut(groups, heavy, 0, true)
    }

    fn cut(&mut self, groups: usize, heavy: usize, worth: usize, is_last: bool) -> Result<()> {
        let (level, cut) = (self.level(), self.level_cut());
        let task = |_, count| {
            if count >= heavy {
                Task::Cut(cut)
            } else {
                Task::Keep
            }
        };
        let plan = Plan {
            groups,
            task: &task,
            worth,
            is_last,
        };
        for (group, digest) in self.reduce(&plan)?.digests {
            self.piles.add(group, Digest { level, ..digest });
        }
        Ok(())
    }

    fn level(&self) -> u8 {
        if self.is_early {
            self.spec.early_level()
        } else {
            0
        }
    }

    pub(super) fn level_cut(&self) -> Cut {
        Cut {
            centroids: self.spec.centroids,
            resolution: self.spec.resolution(self.level()),
        }
    }

    /// Carries out a plan. If anything was done, the rows that are kept are in order of group.
    pub(super) fn reduce(&mut self, plan: &Plan) -> Result<Reduced> {
        if self.pieces.rows(&self.spec) < plan.worth.max(1) {
            return Ok(Reduced::default());
        }
        if let Some(stream) = self.stream.clone() {
            let result = self.reduce_on_gpu(&stream, plan);
            match self.job.or_cpu(result)? {
                Some(reduced) => return Ok(reduced),
                None => self.leave_gpu(),
            }
        }
        self.pieces.move_to_host(&self.spec, plan.groups)?;
        let counts = || buckets::count(&self.pieces.host, &(0..plan.groups));
        if plan.worth > 0 && !plan.is_worthwhile(counts().into_iter()) {
            return Ok(Reduced::default());
        }
        let (reduced, mut kept) = cpu::reduce(&self.job, &self.spec, &self.pieces.host, plan)?;
        self.pieces.host.clear();
        if !kept.rows.is_empty() {
            self.pieces
                .host
                .push(kept.drain_into_piece(self.spec.layout(), plan.groups));
        }
        Ok(reduced)
    }

    pub(super) fn leave_gpu(&mut self) {
        self.stream = None;
        self.overflowed = true;
    }

    /// Leaves every row in place if it fails.
    fn reduce_on_gpu(&mut self, stream: &Stream, plan: &Plan) -> Result<Reduced> {
        self.pieces.move_to_device(stream, &self.spec)?;
        let counted = Counted::new(stream, self.spec.layout(), &self.pieces.device, plan.groups)?;
        if plan.worth > 0
            && !plan.is_worthwhile(counted.counts().iter().map(|&count| count as usize))
        {
            return Ok(Reduced::default());
        }
        let (reduced, kept) = gpu::reduce(stream, &self.spec, &counted, plan)?;
        drop(counted);
        self.pieces.device.clear();
        self.pieces.device.extend((kept.len > 0).then_some(kept));
        Ok(reduced)
    }
}
