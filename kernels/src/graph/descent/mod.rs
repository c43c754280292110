//! NN-Descent: a neighbour of a neighbour is likely to be a neighbour.
//!
//! Rows become *points*, each with a sorted list that is wider than k. In a round, every point calls a
//! *team*: itself, its neighbours, and a sample of the points whose neighbour it is. All pairs of a team
//! are compared, and each member is proposed the best that it lacks. Rounds go on until the lists of a
//! sample hold enough of its true neighbours, and lists are widened whenever rounds stop gaining.
//!
//! Lists are only read during a round. A point's *summary* has the distance to beat, and a Bloom filter
//! of its list, so nothing that it knows is proposed. Proposals meet in an *inbox* of hashed slots, where
//! the nearest wins. So nothing is locked, and no result depends on timing. What a filter or a slot
//! loses gets another chance in the next round, whose hashes differ.

mod cpu;
mod gpu;
mod join;
mod parts;
mod seeds;
mod shape;
mod truth;

use std::time::Duration;

use rayon::prelude::*;

use super::lists::{Lists, Matches, Rooms};
use super::scan::Subset;
use super::{Report, Sink};
use crate::Result;
use crate::device::{Gpu, Job, Placement};
use crate::distance::Metric;
use crate::neighbors::{Frame, Match, Precision, Search};
use gpu::Format;
pub(crate) use gpu::programs;
use seeds::Seeds;
use shape::Shape;
use truth::Truth;

/// Longer lists are left to the exact scan.
const MOST_K: usize = 256;
/// Under a radius that may let in more than that, lists hold this many, and full ones are scanned for.
const RADIUS_K: usize = 32;
/// One team would hold so few rows, which is the exact scan.
const LEAST_ROWS: usize = 129;
/// Lists are widened once a round leaves more than this share of what the last one lacked.
const SLOW: f64 = 0.85;
/// The widest lists are given up after this many rounds that together leave more than that.
const PATIENCE: usize = 6;
/// What typical data needs, with the seeds and the sample counted as two.
const USUAL_ROUNDS: f64 = 8.0;
/// The room for the lists of one wave: 32 MiB.
const WAVE_MATCHES: usize = 1 << 21;
/// In place of a list's length, if it has fewer than k.
const SHORT: u32 = u32::MAX;

/// The points, on either device.
trait Engine {
    /// A round: of each point's team, or of the runs of `seeds`, an order of all the points.
    fn step(&mut self, seeds: Option<&[u32]>) -> Result<()>;
    /// False if there is no room.
    fn widen(&mut self, shape: Shape) -> Result<bool>;
    /// Fills an equal share of `matches` with the best of each source's list, as rows at their true
    /// distances. Returns how many of each are within the radius, or [`SHORT`].
    fn measure(&self, sources: &[u32], radius: f64, matches: &mut [Match]) -> Result<Vec<u32>>;
}

/// The points, and how their images are made.
struct Space<'a> {
    points: Subset<'a>,
    format: Format,
    frame: Frame,
}

#[derive(Clone, Copy)]
pub(super) struct Descent<'a> {
    pub job: &'a Job,
    pub search: &'a Search,
    pub dim: usize,
    pub recall: f64,
    /// It is given up once it has cost as much as scanning this many pairs for each row.
    pub allowance: f64,
}

/// How far the rounds got.
#[derive(Default)]
struct Progress {
    seeded: f64,
    recall: f64,
    rounds: usize,
}

impl Descent<'_> {
    /// Whether lists of this many rows can be found by descent.
    pub fn suits(&self, rows: usize) -> bool {
        rows >= LEAST_ROWS && self.k().is_some_and(|k| k < rows - 1)
    }

    /// The pairs that the exact scan would compare, for each row, in the time that descent usually takes.
    pub fn usual_cost(&self) -> f64 {
        (self.k()).map_or(f64::INFINITY, |k| {
            USUAL_ROUNDS * self.round_cost(Shape::holding(k))
        })
    }

    /// Gives `sink` the lists of `rows`, which are valid, in order and suited. It gives none, and returns
    /// false, if the allowance runs out.
    pub fn search(&self, rows: &Subset<'_>, report: &mut Report, sink: Sink<'_>) -> Result<bool> {
        match self.most_rows(rows)? {
            most if rows.len() > most => parts::search(self, rows, most, report, sink),
            _ => self.search_among(rows, rows, report, sink),
        }
    }

    /// The search for the neighbours that lists hold.
    fn listed(&self) -> Search {
        Search {
            k: self.k().unwrap_or(RADIUS_K),
            ..*self.search
        }
    }

    fn k(&self) -> Option<usize> {
        match self.search.k {
            k @ ..=MOST_K => Some(k),
            _ => self.search.radius.is_finite().then_some(RADIUS_K),
        }
    }

    fn has_gpu(&self) -> bool {
        self.job.placement() != Placement::Cpu && Gpu::get().is_ok()
    }

    /// As for [`Self::usual_cost`]. A team's rows must be gathered, which weighs most where products are fastest.
    fn round_cost(&self, shape: Shape) -> f64 {
        let each = match (self.has_gpu(), self.search.is_product()) {
            (true, true) => 6.0,
            (true, false) | (false, true) => 2.0,
            (false, false) => 0.6,
        };
        each * shape.team.pow(2) as f64
    }

    fn format(&self, rows: &Subset<'_>, is_half: bool) -> Format {
        Format {
            metric: self.search.metric,
            element: rows.rows().element(),
            dim: self.dim,
            is_half: is_half && self.search.is_product(),
        }
    }

    /// The rows that the device has room for.
    fn most_rows(&self, rows: &Subset<'_>) -> Result<usize> {
        let Some(stream) = self.job.place(self.saving(rows))? else {
            return Ok(usize::MAX);
        };
        let format = self.format(rows, self.search.precision == Precision::Half);
        let room = stream.available_memory();
        let bytes = format.point_bytes(Shape::holding(self.listed().k));
        Ok((room - (room / 4).min(1 << 30)) / bytes)
    }

    fn saving(&self, rows: &Subset<'_>) -> Duration {
        let nanos = rows.len() * (20_000 + 300 * self.dim) / rayon::current_num_threads();
        Duration::from_nanos(nanos as u64).saturating_sub(Duration::from_millis(10))
    }

    /// As [`Self::search`], for `sources`, which are some of `rows`.
    fn search_among(
        &self,
        sources: &Subset<'_>,
        rows: &Subset<'_>,
        report: &mut Report,
        sink: Sink<'_>,
    ) -> Result<bool> {
        let (job, search) = (self.job, self.listed());
        let truth = Truth::find(job, &search, sources, rows)?;
        let seeds = Seeds::new(job, search.metric, rows)?;
        let space = self.space(rows, &seeds, &truth);
        let mut point_of = vec![0; rows.len()];
        (seeds.order.iter().zip(0..)).for_each(|(&row, point)| point_of[row as usize] = point);
        let point_of = |row: &u32| point_of[rows.numbers.partition_point(|number| number < row)];
        let sample = Vec::from_iter(truth.lists.iter().map(|(row, _)| point_of(row)));

        let shape = Shape::holding(search.k);
        let (engine, progress) = job.run(
            self.saving(rows),
            |stream| {
                self.descend(
                    gpu::Gpu::new(stream, &space, shape)?,
                    &seeds,
                    &truth,
                    &sample,
                )
            },
            || self.descend(cpu::Cpu::new(job, &space, shape), &seeds, &truth, &sample),
        )?;
        if progress.recall < self.recall && self.allowance.is_finite() {
            return Ok(false);
        }
        let mut points: Vec<_> = match sources.len() == rows.len() {
            true => (0..rows.len() as u32).collect(),
            false => sources.numbers.par_iter().map(point_of).collect(),
        };
        points.sort_unstable();
        let left = self.send(engine, &space, &points, sink)?;
        let listed = points.len() - left.len();
        report.by_descent += listed;
        report.missed += listed as f64 * (1.0 - progress.recall);
        report.seeded += listed as f64 * progress.seeded;
        report.rounds += progress.rounds;
        report.in_half_precision += listed * usize::from(space.format.is_half);
        report.by_scan += left.len();
        if left.len() > 0 {
            left.scan(job, self.search, rows, sink)?;
        }
        Ok(true)
    }

    fn space<'a>(&self, rows: &Subset<'a>, seeds: &Seeds, truth: &Truth) -> Space<'a> {
        let mut frame = Frame::fit(self.search.metric, &rows.rows(), 0..rows.len(), self.dim);
        if self.search.metric == Metric::Dot {
            frame.uncentre();
        }
        let is_half = match self.search.precision {
            Precision::Auto if self.has_gpu() => {
                truth.share_blurred(self.search.metric, &frame, rows.all)
                    <= (1.0 - self.recall) / 4.0
            }
            precision => precision == Precision::Half,
        };
        Space {
            points: rows.pick(seeds.order.iter().map(|&row| row as usize)),
            format: self.format(rows, is_half),
            frame,
        }
    }

    /// Runs rounds until the `sample` of points shows the recall, or more would not help.
    fn descend<'e>(
        &self,
        mut engine: impl Engine + 'e,
        seeds: &Seeds,
        truth: &Truth,
        sample: &[u32],
    ) -> Result<(Box<dyn Engine + 'e>, Progress)> {
        let k = self.listed().k;
        let recall = |engine: &dyn Engine| -> Result<f64> {
            let mut matches = bytemuck::zeroed_vec(sample.len() * k);
            let counts = engine.measure(sample, f64::INFINITY, &mut matches)?;
            Ok(truth.recall(&counts, &matches))
        };
        (seeds.scans.iter()).try_for_each(|scan| engine.step(Some(scan)))?;
        let mut progress = Progress::default();
        progress.seeded = recall(&engine)?;
        progress.recall = progress.seeded;
        // What the lists lacked after each round at their present width.
        let (mut shape, mut lacking, mut cost) = (Shape::holding(k), Vec::new(), 0.0);
        let is_slow = |lacking: &[f64], rounds: usize| match lacking {
            [earlier @ .., last] if earlier.len() >= rounds => {
                *last > SLOW * earlier[earlier.len() - rounds]
            }
            _ => false,
        };
        while progress.rounds == 0 || progress.recall < self.recall {
            if is_slow(&lacking, 1)
                && let Some(wider) = shape.wider()
                && engine.widen(wider)?
            {
                (shape, lacking) = (wider, Vec::new());
            }
            cost += self.round_cost(shape);
            if is_slow(&lacking, PATIENCE) || cost > self.allowance {
                break;
            }
            engine.step(None)?;
            progress.rounds += 1;
            progress.recall = recall(&engine)?;
            lacking.push(1.0 - progress.recall);
        }
        Ok((Box::new(engine), progress))
    }

    /// Gives `sink` the lists of `points`, and returns those that the exact scan must find: lists that
    /// are short, or may be cut short, and all that are left if the GPU fails.
    fn send<'a>(
        &self,
        engine: Box<dyn Engine + '_>,
        space: &Space<'a>,
        points: &[u32],
        sink: Sink<'_>,
    ) -> Result<Subset<'a>> {
        let (width, limit) = (self.listed().k, self.job.budget().limit());
        let room = limit.map_or(WAVE_MATCHES, |limit| WAVE_MATCHES.min(limit / 128));
        let longest = width - usize::from(width < self.search.k);
        let (mut waves, mut left) = (points.chunks((room / width).max(1)), Vec::new());
        let rooms = Rooms::default();
        while let Some(wave) = waves.next() {
            let mut matches = rooms.take(wave.len() * width);
            let mut counts = match engine.measure(wave, self.search.radius, &mut matches) {
                Ok(counts) => counts,
                Err(error) => {
                    self.job.fall_back(error)?;
                    left.extend(wave.iter().chain(waves.flatten()));
                    break;
                }
            };
            let mut sources = Vec::with_capacity(wave.len());
            for (index, &point) in wave.iter().enumerate() {
                if counts[index] as usize > longest {
                    left.push(point);
                    continue;
                }
                if sources.len() < index {
                    counts[sources.len()] = counts[index];
                    matches.copy_within(index * width..(index + 1) * width, sources.len() * width);
                }
                sources.push(space.points.numbers[point as usize]);
            }
            let matches = Matches::Padded {
                width,
                counts,
                matches,
            };
            sink(Lists::new(sources, matches))?;
        }
        Ok((space.points).pick(left.into_iter().map(|point| point as usize)))
    }
}
