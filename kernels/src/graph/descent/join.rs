//! The local join on the CPU; `join.cu` is the GPU's.

use super::cpu::Cpu;
use super::shape::{ABSENT, hash};
use super::tile::{Tile, prefetch_all};
use crate::Result;

/// The members that are tested against one other at a time.
const LANES: usize = 16;
/// A member is proposed the best that it lacks from each of this many shares of its team.
const SHARES: usize = 4;

/// One thread's room for a team.
pub(super) struct Team<'a> {
    engine: &'a Cpu<'a>,
    pub tile: Tile<'a>,
    /// For each member, the distance of every member from it, `stride` apart.
    distances: Vec<f32>,
    /// For each word of a summary, every member's, `stride` apart.
    words: Vec<u32>,
    /// Where each member would be noted in a summary.
    probes: Vec<(usize, u32)>,
    stride: usize,
    /// Slots of inboxes, and what they are offered. They wait for one team, while the slots are fetched.
    proposals: Vec<(usize, u64)>,
}

impl<'a> Team<'a> {
    pub fn new(engine: &'a Cpu<'a>) -> Self {
        let stride = engine.shape.team;
        Self {
            engine,
            tile: engine.tile(),
            distances: vec![0.0; stride * stride],
            words: vec![0; engine.shape.summary * stride],
            probes: Vec::new(),
            stride,
            proposals: Vec::new(),
        }
    }

    /// Compares the members, chooses the proposals, and empties the team.
    pub fn join(&mut self) -> Result<()> {
        let (engine, shape, salt, stride) = (
            self.engine,
            self.engine.shape,
            self.engine.salt(),
            self.stride,
        );
        let summary =
            |member: u32| &engine.summaries[member as usize * shape.summary..][..shape.summary];
        self.tile.load(self.tile.members[0]);
        let members = &self.tile.members;
        members
            .iter()
            .for_each(|&member| prefetch_all(summary(member)));
        self.tile
            .compare(&self.tile, &mut self.distances[..members.len() * stride])?;
        if !engine.space.format.metric.is_symmetric() {
            (0..members.len()).for_each(|a| {
                (0..a).for_each(|b| self.distances.swap(a * stride + b, b * stride + a))
            });
        }
        self.probes.clear();
        (self.probes).extend(
            members
                .iter()
                .map(|&member| shape.probe(hash(member, salt))),
        );
        // Four members at a time, which transposes in registers.
        for (first, members) in members.chunks(4).enumerate() {
            let summaries: [_; 4] = std::array::from_fn(|i| {
                summary(members[i.min(members.len() - 1)])
                    .as_chunks::<4>()
                    .0
            });
            for (index, words) in self.words.chunks_exact_mut(4 * stride).enumerate() {
                let block = summaries.map(|summary| summary[index]);
                for (word, to) in words.chunks_exact_mut(stride).enumerate() {
                    to.as_chunks_mut::<4>().0[first] = block.map(|own| own[word]);
                }
            }
        }
        self.send();
        choose(self);
        self.tile.members.clear();
        Ok(())
    }

    /// Makes the proposals that are waiting.
    pub fn send(&mut self) {
        (self.proposals.drain(..)).for_each(|proposal| self.engine.propose(proposal));
    }
}

/// Chooses for each member the nearest of each share that beats its list and is not in it.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn choose(team: &mut Team<'_>) {
    let (all, runs) = (&team.tile.members, team.stride / LANES);
    let distances = team.distances.as_chunks::<LANES>().0;
    let words = team.words.as_chunks::<LANES>().0;
    for (run, members) in all.chunks(LANES).enumerate() {
        for share in 0..SHARES {
            let (mut best, mut chosen) = (words[run].map(f32::from_bits), [ABSENT; LANES]);
            for place in (share..all.len()).step_by(SHARES) {
                let ((word, bits), other) = (team.probes[place], all[place]);
                let (distances, words) = (distances[place * runs + run], words[word * runs + run]);
                for lane in 0..LANES {
                    let is_better = (distances[lane] < best[lane]) & (words[lane] & bits != bits);
                    best[lane] = if is_better {
                        distances[lane]
                    } else {
                        best[lane]
                    };
                    chosen[lane] = if is_better { other } else { chosen[lane] };
                }
            }
            let (best, chosen) = std::hint::black_box((best, chosen));
            let is_found = |lane: usize| u32::from(chosen[lane] != ABSENT) << lane;
            let mut found = (0..LANES).map(is_found).fold(0, |found, bit| found | bit)
                & ((1 << members.len()) - 1);
            while found != 0 {
                let lane = found.trailing_zeros() as usize;
                (team.proposals).push(team.engine.proposal(
                    members[lane],
                    chosen[lane],
                    best[lane],
                ));
                found &= found - 1;
            }
        }
    }
}
