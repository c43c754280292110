//! NN-Descent: a neighbour of a neighbour is likely to be a neighbour.
//!
//! Rows become *points*, each with a sorted list that is wider than k. In a round, some of them each call a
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
mod integers;
mod join;
mod parts;
mod scan;
mod seeds;
mod shape;
mod tile;
mod truth;

use std::time::Duration;

use rayon::prelude::*;

use super::lists::{Lists, Matches, Rooms};
use super::scan::Subset;
use super::{Report, Sink, has_gpu};
use crate::Result;
use crate::device::Job;
use crate::distance::Metric;
use crate::neighbors::{Frame, Match, Mirror, Precision, Search};
use gpu::Format;
pub(crate) use gpu::programs;
use seeds::Seeds;
use shape::{Shape, TURNS};
use truth::Truth;

/// Longer lists are left to the exact scan.
const MOST_K: usize = 256;
/// Under a radius that may let in more than that, lists hold this many, and full ones are scanned for.
const RADIUS_K: usize = 32;
/// One team would hold so few rows, which is the exact scan.
const LEAST_ROWS: usize = 129;
/// Fewer rows are not worth starting a GPU to ask.
const LEAST_PAYING_ROWS: usize = 10_000;
/// Lists are widened once a sweep, a round for each turn, leaves more than this share of what they lacked.
const SLOW: f64 = 0.75;
/// The widest lists are given up after this many sweeps that together leave more than that.
const PATIENCE: usize = 6;
/// Unless it is asked for by name, descent is given up after this share of the exact scan's time.
const ALLOWANCE: f64 = 0.4;
/// The room for the lists of one wave: 32 MiB.
const WAVE_MATCHES: usize = 1 << 21;
/// In place of a list's length, if it has fewer than k.
const SHORT: u32 = u32::MAX;

/// The points, on either device.
trait Engine {
    /// Fills the lists from within clusters.
    fn seed(&mut self, seeds: &Seeds) -> Result<()>;
    /// Joins the teams of every [`TURNS`]-th point, from `turn` on.
    fn round(&mut self, turn: u32) -> Result<()>;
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
    /// Whether lists of this many rows can be found by descent. No sample can show that they are exact.
    pub fn suits(&self, rows: usize) -> bool {
        self.recall < 1.0 && rows >= LEAST_ROWS && self.k().is_some_and(|k| k < rows - 1)
    }

    /// Whether descent is likely to list this many rows well within its allowance, which it is then given.
    /// Under `dot` few rows are anyone's neighbour, and the rest join too few teams.
    pub fn if_it_pays(self, rows: usize) -> Option<Self> {
        let allowance = ALLOWANCE * rows as f64;
        let pays = rows >= LEAST_PAYING_ROWS
            && self.suits(rows)
            && self.search.metric != Metric::Dot
            && 1.5 * self.usual_cost(rows) < allowance;
        pays.then_some(Self { allowance, ..self })
    }

    /// Whether it is likely to be quicker than training clusters and scanning a sixteenth of them.
    pub fn beats_clusters(&self, rows: usize) -> bool {
        let selecting = if has_gpu(self.job) { 150_000 } else { 10_000 };
        self.usual_cost(rows) < (rows / 16 + 20 * rows.isqrt() + selecting) as f64
    }

    /// The pairs that the exact scan would compare, for each row, in the time that descent usually takes.
    fn usual_cost(&self, rows: usize) -> f64 {
        let (seeding, rounds) = match (has_gpu(self.job), self.search.is_product()) {
            (true, true) => (120_000, 12.0),
            (true, false) => (5_000 + rows.isqrt(), 12.0),
            (false, true) => (25 * rows.isqrt(), 5.0),
            (false, false) => (5 * rows.isqrt() + 1000, 8.0),
        };
        seeding as f64 + rounds * self.round_cost(Shape::holding(self.listed().k))
    }

    /// Gives `sink` the lists of `rows`, which are valid, in order and suited. It gives none, and returns
    /// false, if the allowance runs out.
    pub fn search(&self, rows: &Subset<'_>, report: &mut Report, sink: Sink<'_>) -> Result<bool> {
        let most = self.most_rows(rows)?;
        if rows.len() > most {
            return parts::search(self, rows, most, report, sink);
        }
        // The sample, the seeds and the rounds would each send the rows.
        let upload = |stream: &_| Mirror::upload(stream, &rows.rows(), self.dim);
        let mirror = self.job.run(self.saving(rows), upload, || Ok(None))?;
        let all = rows.all.mirrored(mirror.as_ref());
        let rows = Subset::new(&all, rows.numbers.clone());
        self.search_among(&rows, &rows, report, sink)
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

    /// As for [`Self::usual_cost`]. A team's rows must be gathered, which weighs most where products are fastest.
    fn round_cost(&self, shape: Shape) -> f64 {
        let each = match (has_gpu(self.job), self.search.is_product()) {
            (true, true) => 7.0,
            (true, false) | (false, true) => 2.0,
            (false, false) => 0.6,
        };
        each * shape.team.pow(2) as f64 / f64::from(TURNS)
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
        // The estimate counts a short list as empty, but the scan mends those.
        let short = left.len() as f64 * f64::from(self.search.k == search.k);
        report.missed += (points.len() as f64 * (1.0 - progress.recall) - short).max(0.0);
        report.seeded += listed as f64 * progress.seeded;
        report.rounds += progress.rounds;
        report.in_half_precision += listed * usize::from(space.format.is_half);
        report.by_scan += left.len();
        left.scan(job, self.search, rows, sink).map(|()| true)
    }

    fn space<'a>(&self, rows: &Subset<'a>, seeds: &Seeds, truth: &Truth) -> Space<'a> {
        let mut frame = Frame::fit(self.search.metric, &rows.rows(), 0..rows.len(), self.dim);
        if self.search.metric == Metric::Dot {
            frame.uncentre();
        }
        let is_half = match self.search.precision {
            Precision::Auto => {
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
        engine.seed(seeds)?;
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
        let turns = TURNS as usize;
        // About a standard error of the estimate.
        let aim = self.recall + 0.05 * (1.0 - self.recall);
        while progress.rounds == 0 || progress.recall < aim {
            if is_slow(&lacking, turns)
                && let Some(wider) = shape.wider()
                && engine.widen(wider)?
            {
                (shape, lacking) = (wider, Vec::new());
            }
            cost += self.round_cost(shape);
            if is_slow(&lacking, PATIENCE * turns) || cost > self.allowance {
                break;
            }
            engine.round((progress.rounds % turns) as u32)?;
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
