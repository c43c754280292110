//! The digests of each group, merged in levels so that their size grows at most with the logarithm
//! of the rows. One level is a single running digest, which only a changing distribution fills.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::fold::{self, fold};
use super::merge::{Merge, merge_all};
use super::{Digest, Spec};
use crate::Result;
use crate::device::Job;

/// A level is merged once it has the knots of this many full digests.
const FAN_IN: usize = 8;
const FOLDS_A_THREAD: usize = 4;

#[derive(Default)]
pub(super) struct Piles {
    groups: BTreeMap<u32, Vec<Level>>,
    /// The groups and levels that have grown since they were last looked at.
    grown: Vec<(u32, u8)>,
    bytes: usize,
}

#[derive(Default)]
struct Level {
    digests: Vec<Digest>,
    knots: usize,
    centroids: u32,
}

fn bytes_of(digest: &Digest) -> usize {
    digest.heap_bytes() + 2 * size_of::<Digest>() + size_of::<Level>()
}

impl Piles {
    pub(super) fn add(&mut self, group: u32, digest: Digest) {
        let levels = self.groups.entry(group).or_default();
        let index = usize::from(digest.level);
        if levels.len() <= index {
            levels.reserve_exact(index + 1 - levels.len());
            levels.resize_with(index + 1, Level::default);
        }
        let level = &mut levels[index];
        level.knots += digest.len();
        level.centroids = level.centroids.max(digest.centroids);
        self.bytes += bytes_of(&digest);
        self.grown.push((group, digest.level));
        level.digests.push(digest);
    }

    /// Merges the levels that are full. With `patience`, they hold that many times more.
    pub(super) fn settle(&mut self, job: &Job, spec: &Spec, patience: usize) -> Result<()> {
        while !self.grown.is_empty() {
            let (mut places, mut merges) = (Vec::new(), Vec::new());
            for (group, index) in std::mem::take(&mut self.grown) {
                let Some(levels) = self.groups.get_mut(&group) else {
                    continue;
                };
                let level = &mut levels[usize::from(index)];
                let full = FAN_IN * patience * (level.centroids * spec.fineness(index)) as usize;
                // Cuts near the ends fall on the same rows, so a full digest has a few knots fewer.
                let is_full = level.knots >= full - full / (2 * FAN_IN);
                if is_full && level.digests.len() > usize::from(index != fold::LEVEL) {
                    let sources = std::mem::take(level).digests;
                    self.bytes -= sources.iter().map(bytes_of).sum::<usize>();
                    let above = index.saturating_add(1);
                    merges.push(Merge::new(sources, spec.fineness(above)));
                    places.push((group, above));
                }
            }
            let (merged, _) = merge_all(job, merges, spec.wants_centres())?;
            let arrivals: Vec<_> = (places.into_iter().zip(merged))
                .map(|((group, level), new)| (group, Digest { level, ..new }))
                .map(|(group, new)| (group, self.take_running(group, new.level), new))
                .collect();
            let settled = |(group, running, new)| match running {
                Some(old) => (group, fold(spec, &old, &new)),
                None => (group, new),
            };
            let settled: Vec<_> = (arrivals.into_par_iter().with_min_len(FOLDS_A_THREAD))
                .map(settled)
                .collect();
            for (group, digest) in settled {
                self.add(group, digest);
            }
        }
        Ok(())
    }

    /// The digest into which one that arrives at this level is to be folded.
    fn take_running(&mut self, group: u32, index: u8) -> Option<Digest> {
        let levels = self.groups.get_mut(&group).filter(|_| index == fold::LEVEL);
        let level = levels?.get_mut(usize::from(index))?;
        let digest = level.digests.pop()?;
        level.knots -= digest.len();
        self.bytes -= bytes_of(&digest);
        Some(digest)
    }

    /// Makes the next [`Self::settle`] look at every level.
    pub(super) fn reconsider(&mut self) {
        for (&group, levels) in &self.groups {
            self.grown
                .extend((0..levels.len()).map(|index| (group, index as u8)));
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The groups that have digests, in order.
    pub(super) fn groups(&self) -> impl Iterator<Item = u32> {
        self.groups.keys().copied()
    }

    pub(super) fn digests(&self, group: u32) -> impl Iterator<Item = &Digest> {
        let levels = self.groups.get(&group).into_iter().flatten();
        levels.flat_map(|level| &level.digests)
    }

    /// Each group with its digests, in order.
    pub(super) fn into_groups(self) -> impl Iterator<Item = (u32, Vec<Digest>)> {
        let flatten =
            |levels: Vec<Level>| levels.into_iter().flat_map(|level| level.digests).collect();
        self.groups
            .into_iter()
            .map(move |(group, levels)| (group, flatten(levels)))
    }

    pub(super) fn absorb(&mut self, other: Self) {
        for (group, digests) in other.into_groups() {
            digests
                .into_iter()
                .for_each(|digest| self.add(group, digest));
        }
    }
}
