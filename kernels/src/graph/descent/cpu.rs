//! NN-Descent on the CPU, by the steps of `lists.cu` and `points.cu`.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;

use super::join::Team;
use super::scan::scan;
use super::seeds::Seeds;
use super::shape::{ABSENT, EMPTY, INBOX, SCRAMBLE, Shape, TURNS, hash, inbox_slot, salt};
use super::tile::{Images, Tile, prefetch_all};
use super::{Engine, SHORT, Space};
use crate::Result;
use crate::device::Job;
use crate::neighbors::{Match, Rows, pieces};
use crate::primitives::prefetch;

/// The points that a thread takes at a time.
const TASK_POINTS: usize = 256;

pub(super) struct Cpu<'a> {
    pub job: Job,
    pub space: &'a Space<'a>,
    rows: Rows<'a>,
    pub shape: Shape,
    steps: u32,
    images: Images,
    salt: u32,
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
            images: Images::new(space),
            salt: 0,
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
        self.salt
    }

    pub fn tile(&self) -> Tile<'_> {
        Tile::new(self.space, &self.images)
    }

    /// The slot in which `other` is to be proposed to `point`, which is asked for, and its key.
    #[inline]
    pub fn proposal(&self, point: u32, other: u32, distance: f32) -> (usize, u64) {
        let slot = point as usize * INBOX + inbox_slot(hash(other, self.salt));
        prefetch(self.inboxes.as_ptr().wrapping_add(slot));
        (slot, key(distance, other))
    }

    /// Of the points that are proposed for one slot the nearest stays, in whatever order they come.
    pub fn propose(&self, (slot, key): (usize, u64)) {
        if key < self.inboxes[slot].load(Relaxed) {
            self.inboxes[slot].fetch_min(key, Relaxed);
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
    fn find_reverse(&self, turn: u32) {
        let (shape, salt, places) = (self.shape, self.salt(), self.shape.team / 2);
        let lists = self.lists.par_chunks(shape.width).enumerate();
        lists
            .with_min_len(TASK_POINTS)
            .for_each_init(Vec::new, |targets, (source, list)| {
                let own = hash(source as u32, salt);
                let (word, bits) = shape.probe(own);
                let scrambled = (source as u32 ^ salt).wrapping_mul(SCRAMBLE);
                targets.resize(shape.width, 0);
                let mut count = 0;
                for target in list.iter().map(|&key| key as u32) {
                    targets[count] = target;
                    count += usize::from((target != ABSENT) & (target % TURNS == turn));
                }
                let targets = targets[..count].iter().copied();
                let noted = |target: u32| &self.summaries[target as usize * shape.summary + word];
                let slot = |target: u32| {
                    &self.reverse
                        [target as usize * places + ((hash(own, target) as usize * places) >> 32)]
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
            (self.shape).member(
                (point as u32, place),
                scrambled,
                (salt, self.rows.len()),
                neighbor,
            )
        };
        members.extend((0..self.shape.team).map(member));
        members.retain(|&member| member != ABSENT);
        reverse.iter().for_each(|slot| slot.store(0, Relaxed));
    }

    /// Merges each inbox into its list, which holds none of those points, and writes the summaries.
    fn merge(&mut self) {
        self.steps += 1;
        self.salt = salt(self.steps);
        let (shape, salt) = (self.shape, self.salt);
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
            merge(list, &arrivals[..count]);

            summary.fill(0);
            summary[0] = threshold(list).to_bits();
            let known = list.iter().take_while(|&&key| key != EMPTY);
            for other in known.map(|&key| key as u32).chain([point as u32]) {
                let (word, bits) = shape.probe(hash(other, salt));
                summary[word] |= bits;
            }
        });
    }
}

impl Engine for Cpu<'_> {
    fn seed(&mut self, seeds: &Seeds) -> Result<()> {
        // A metric that is no product gains nothing from a large tile.
        let clusters = seeds.clusters(if self.space.format.is_product() {
            usize::MAX
        } else {
            2
        });
        let mut lists = std::mem::take(&mut self.lists);
        let (mut later, mut tasks) = (&mut lists[..], Vec::new());
        for (homes, members) in &clusters {
            let own = later.split_off_mut(..homes.len() * self.shape.width);
            tasks.extend(own.map(|own| (homes.start, members, own)));
        }
        (tasks.into_par_iter())
            .try_for_each(|(first, members, lists)| scan(self, first, members, lists))?;
        self.lists = lists;
        self.merge();
        Ok(())
    }

    fn round(&mut self, turn: u32) -> Result<()> {
        self.find_reverse(turn);
        let tasks = Vec::from_iter(pieces(0..self.rows.len(), TASK_POINTS));
        tasks.into_par_iter().try_for_each_init(
            || Team::new(self),
            |team, points| {
                for point in points.filter(|&point| point as u32 % TURNS == turn) {
                    self.take_members(point, &mut team.tile.members);
                    team.join()?;
                }
                team.send();
                self.job.check()
            },
        )?;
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
            let others = others.take_while(|&other| other != ABSENT);
            let others = Vec::from_iter(others.map(|other| (other, self.rows.row(other as usize))));
            for (index, &(other, values)) in others.iter().enumerate() {
                let ahead =
                    others
                        .iter()
                        .take(index + 4)
                        .skip(if index == 0 { 0 } else { index + 3 });
                ahead.for_each(|(_, values)| prefetch_all(values.bytes()));
                let distance = self.space.format.metric.distance(own, values)?;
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

#[inline]
pub(super) fn key(distance: f32, point: u32) -> u64 {
    u64::from(flip(distance.to_bits()) ^ 1 << 31) << 32 | u64::from(point)
}

/// The distance that a point must beat to enter a list.
#[inline]
pub(super) fn threshold(list: &[u64]) -> f32 {
    match list[list.len() - 1] {
        EMPTY => f32::INFINITY,
        last => f32::from_bits(flip((last >> 32) as u32 ^ 1 << 31)),
    }
}

/// Leaves in `list` the least of its keys and of `arrivals`. Both are in order.
pub(super) fn merge(list: &mut [u64], arrivals: &[u64]) {
    // From the back, so that no key is overwritten before it has moved.
    let (mut kept, mut count) = (list.len(), arrivals.len().min(list.len()));
    while count > 0 {
        let is_old = kept > 0 && list[kept - 1] > arrivals[count - 1];
        (kept, count) = (kept - usize::from(is_old), count - usize::from(!is_old));
        let key = if is_old { list[kept] } else { arrivals[count] };
        if let Some(place) = list.get_mut(kept + count) {
            *place = key;
        }
    }
}
