//! NN-Descent on the CPU, by the steps of `lists.cu` and `points.cu`.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use half::f16;
use rayon::prelude::*;

use super::join::Team;
use super::shape::{ABSENT, EMPTY, INBOX, SCRAMBLE, Shape, hash, inbox_slot, salt};
use super::{Engine, SHORT, Space};
use crate::Result;
use crate::device::Job;
use crate::neighbors::{Match, Rows};
use crate::primitives::prefetch;

/// The points that a thread takes at a time.
const TASK_POINTS: usize = 256;

pub(super) struct Cpu<'a> {
    job: Job,
    pub space: &'a Space<'a>,
    pub rows: Rows<'a>,
    pub shape: Shape,
    steps: u32,
    /// Under a metric that is a product, the points' images, end to end.
    pub images: Vec<f32>,
    lists: Vec<u64>,
    inboxes: Vec<AtomicU64>,
    pub summaries: Vec<u32>,
    reverse: Vec<AtomicU32>,
}

impl<'a> Cpu<'a> {
    pub fn new(job: &Job, space: &'a Space<'a>, shape: Shape) -> Self {
        let (rows, len) = (space.points.rows(), space.points.len());
        let slots = (0..len * INBOX).into_par_iter();
        let mut engine = Self {
            job: job.clone(),
            space,
            shape,
            steps: 0,
            images: images(space, &rows),
            rows,
            lists: Vec::new(),
            inboxes: slots.map(|_| EMPTY.into()).collect(),
            summaries: Vec::new(),
            reverse: Vec::new(),
        };
        engine.reshape(shape);
        engine
    }

    pub fn salt(&self) -> u32 {
        salt(self.steps)
    }

    /// Of the points that are proposed for one slot the nearest stays, in whatever order they come.
    pub fn propose(&self, proposals: &[(u32, u32, f32)]) {
        let salt = self.salt();
        let slot = |point: u32, other: u32| {
            &self.inboxes[point as usize * INBOX + inbox_slot(hash(other, salt))]
        };
        (proposals.iter()).for_each(|&(point, other, _)| prefetch(slot(point, other)));
        for &(point, other, distance) in proposals {
            let key = u64::from(flip(distance.to_bits()) ^ 1 << 31) << 32 | u64::from(other);
            let slot = slot(point, other);
            if key < slot.load(Relaxed) {
                slot.fetch_min(key, Relaxed);
            }
        }
    }

    fn reshape(&mut self, shape: Shape) {
        let (len, narrow) = (self.rows.len(), self.shape.width);
        let mut lists = vec![EMPTY; len * shape.width];
        (lists.par_chunks_mut(shape.width))
            .zip(self.lists.par_chunks(narrow))
            .for_each(|(wide, list)| wide[..narrow].copy_from_slice(list));
        (self.shape, self.lists) = (shape, lists);
        self.summaries = vec![0; len * shape.summary];
        self.reverse = (0..len * shape.team / 2).map(|_| 0.into()).collect();
        self.merge();
    }

    fn neighbor(&self, point: u32, rank: usize) -> u32 {
        self.lists[point as usize * self.shape.width + rank] as u32
    }

    /// Enters each point for the teams of its neighbours that do not know it.
    fn find_reverse(&self) {
        let (shape, salt, places) = (self.shape, self.salt(), self.shape.team / 2);
        let lists = self.lists.par_chunks(shape.width).enumerate();
        lists.with_min_len(TASK_POINTS).for_each(|(source, list)| {
            let own = hash(source as u32, salt);
            let (word, bits) = shape.probe(own);
            let scrambled = (source as u32 ^ salt).wrapping_mul(SCRAMBLE);
            let targets = list.iter().map(|&key| key as u32);
            let targets = targets.take_while(|&target| target != ABSENT);
            let noted = |target: u32| &self.summaries[target as usize * shape.summary + word];
            let slot = |target: u32| {
                &self.reverse[target as usize * places + hash(own, target) as usize % places]
            };
            for target in targets.clone() {
                prefetch(noted(target));
                prefetch(slot(target));
            }
            for target in targets.filter(|&target| noted(target) & bits != bits) {
                if scrambled > slot(target).load(Relaxed) {
                    slot(target).fetch_max(scrambled, Relaxed);
                }
            }
        });
    }

    /// Also clears the places of reverse neighbours for the next round.
    fn take_members(&self, point: usize, members: &mut Vec<u32>) {
        let (places, salt) = (self.shape.team / 2, self.salt());
        let reverse = &self.reverse[point * places..][..places];
        let member = |place: usize| {
            let slot = place.checked_sub(places).map(|slot| &reverse[slot]);
            let scrambled = slot.map_or(0, |slot| slot.load(Relaxed));
            let neighbor = |point, rank| self.neighbor(point, rank);
            (self.shape).member((point as u32, place), scrambled, salt, neighbor)
        };
        members.extend((0..self.shape.team).map(member));
        members.retain(|&member| member != ABSENT);
        reverse.iter().for_each(|slot| slot.store(0, Relaxed));
    }

    /// Merges each inbox into its list, which holds none of those points, and writes the summaries.
    fn merge(&mut self) {
        let (shape, salt) = (self.shape, self.salt());
        let each = (self.lists.par_chunks_mut(shape.width))
            .zip(self.inboxes.par_chunks_mut(INBOX))
            .zip(self.summaries.par_chunks_mut(shape.summary));
        let each = each.enumerate().with_min_len(TASK_POINTS);
        each.for_each(|(point, ((list, inbox), summary))| {
            let (mut arrivals, mut count) = ([EMPTY; INBOX + 1], 0);
            for slot in inbox {
                arrivals[count] = std::mem::replace(slot.get_mut(), EMPTY);
                count += usize::from(arrivals[count] != EMPTY);
            }
            arrivals[..count].sort_unstable();
            // From the back, so that no entry is overwritten before it has moved.
            let mut kept = list.len();
            while count > 0 {
                let is_old = kept > 0 && list[kept - 1] > arrivals[count - 1];
                (kept, count) = (kept - usize::from(is_old), count - usize::from(!is_old));
                let key = if is_old { list[kept] } else { arrivals[count] };
                if let Some(place) = list.get_mut(kept + count) {
                    *place = key;
                }
            }

            summary.fill(0);
            summary[0] = match list[list.len() - 1] {
                EMPTY => f32::INFINITY.to_bits(),
                last => flip((last >> 32) as u32 ^ 1 << 31),
            };
            let known = list.iter().take_while(|&&key| key != EMPTY);
            for other in known.map(|&key| key as u32).chain([point as u32]) {
                let (word, bits) = shape.probe(hash(other, salt));
                summary[word] |= bits;
            }
        });
    }
}

impl Engine for Cpu<'_> {
    fn step(&mut self, seeds: Option<&[u32]>) -> Result<()> {
        let start = || Team::new(self);
        match seeds {
            Some(seeds) => {
                let teams = seeds.par_chunks(self.shape.team);
                teams.try_for_each_init(start, |team, members| {
                    team.members.extend(members);
                    team.join(true).and(self.job.check())
                })
            }
            None => {
                self.find_reverse();
                let points = (0..self.rows.len()).into_par_iter();
                (points.with_min_len(TASK_POINTS)).try_for_each_init(start, |team, point| {
                    self.take_members(point, &mut team.members);
                    team.join(false).and(self.job.check())
                })
            }
        }?;
        self.steps += 1;
        self.merge();
        Ok(())
    }

    fn widen(&mut self, shape: Shape) -> Result<bool> {
        self.reshape(shape);
        Ok(true)
    }

    fn measure(&self, sources: &[u32], radius: f64, matches: &mut [Match]) -> Result<Vec<u32>> {
        let k = matches.len() / sources.len();
        let measure = |found: &mut Vec<Match>, (best, &source): (&mut [Match], &u32)| {
            self.job.check()?;
            let others = (0..self.shape.measured(k)).map(|rank| self.neighbor(source, rank));
            let own = self.rows.row(source as usize);
            found.clear();
            for other in others.take_while(|&other| other != ABSENT) {
                let metric = self.space.format.metric;
                let distance = metric.distance(own, self.rows.row(other as usize))?;
                found.extend(distance.map(|distance| Match {
                    distance: distance + 0.0,
                    row: self.space.points.numbers[other as usize] as usize,
                }));
            }
            if found.len() < k {
                return Ok(SHORT);
            }
            found
                .sort_unstable_by(|a, b| a.distance.total_cmp(&b.distance).then(a.row.cmp(&b.row)));
            best.copy_from_slice(&found[..k]);
            Ok(best.partition_point(|found| found.distance <= radius) as u32)
        };
        let each = matches.par_chunks_mut(k).zip(sources);
        each.map_init(Vec::new, measure).collect()
    }
}

/// Between the bits of a float and those of a signed integer in the same order.
fn flip(bits: u32) -> u32 {
    bits ^ ((bits.cast_signed() >> 31).cast_unsigned() >> 1)
}

/// Centred and scaled, with outliers clamped. Half precision is no faster here, but rounds as on a GPU.
fn images(space: &Space<'_>, rows: &Rows<'_>) -> Vec<f32> {
    let (format, frame) = (space.format, &space.frame);
    if !format.is_product() {
        return Vec::new();
    }
    let mut images = vec![0.0; rows.len() * format.dim];
    let each = images.par_chunks_mut(format.dim).enumerate();
    let write = |wide: &mut Vec<f64>, (point, image): (usize, &mut [f32])| {
        frame.embed(rows.row(point), wide);
        for ((value, wide), centre) in image.iter_mut().zip(wide).zip(&frame.centre) {
            *value = ((*wide - centre) * frame.scale).clamp(-1e15, 1e15) as f32;
        }
        if format.is_half {
            let round = |value: f32| f16::from_f32(value).clamp(f16::MIN, f16::MAX).to_f32();
            image.iter_mut().for_each(|value| *value = round(*value));
        }
    };
    (each.with_min_len(TASK_POINTS)).for_each_init(|| vec![0.0; format.dim], write);
    images
}
