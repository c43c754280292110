//! Centres for a set of rows, by Lloyd's k-means on a sample. The exact search assigns the rows.

use rayon::prelude::*;

use super::scan::Subset;
use super::workers::in_order;
use crate::Result;
use crate::device::Job;
use crate::distance::Metric;
use crate::neighbors::{Group, Precision, Rows, Search, Searcher, Shuffle};
use crate::vectors::{Matrix, Values};

const SAMPLE_PER_CENTRE: usize = 128;
const ROUNDS: usize = 6;
const TASK_ROWS: usize = 1 << 15;

pub(super) struct Centres {
    metric: Metric,
    matrix: Matrix,
}

impl Centres {
    /// `count` is at most the number of rows, which are all valid. Under a metric for which a mean is
    /// no centre, the centres are sampled rows.
    pub fn fit(job: &Job, metric: Metric, rows: &Subset<'_>, count: usize) -> Result<Self> {
        let sample = even_sample(rows, count * SAMPLE_PER_CENTRE);
        let sample = sample.rows();
        let dim = sample.row(0).len();
        let mut centres = Self::new(metric, (0..count).map(|index| sample.row(index)));
        if !matches!(
            metric,
            Metric::L2 | Metric::SquaredL2 | Metric::Cosine | Metric::Correlation
        ) {
            return Ok(centres);
        }
        for _ in 0..ROUNDS {
            let mut members = vec![Vec::new(); count];
            for (row, centre) in centres.nearest(job, &sample, 1)?.into_iter().enumerate() {
                members[centre as usize].push(row);
            }
            let mean = |(centre, members): (usize, Vec<usize>)| {
                let (mut mean, mut image) = (vec![0.0; dim], vec![0.0; dim]);
                for &row in &members {
                    if let Some(embedding) = metric.embedding() {
                        embedding.apply(sample.row(row), &mut image);
                    }
                    let share = 1.0 / members.len() as f64;
                    (mean.iter_mut().zip(&image)).for_each(|(mean, value)| *mean += share * value);
                }
                match !members.is_empty() && metric.is_valid(Values::F64(&mean)) {
                    true => mean,
                    false => centres.matrix.vectors().row(centre).to_f64(),
                }
            };
            let means: Vec<_> = members.into_par_iter().enumerate().map(mean).collect();
            centres = Self::new(metric, means.iter().map(|mean| Values::F64(mean)));
        }
        Ok(centres)
    }

    fn new<'a>(metric: Metric, rows: impl Iterator<Item = Values<'a>>) -> Self {
        let rows: Vec<_> = rows.collect();
        let mut matrix = Matrix::new(rows[0].element(), rows[0].len());
        rows.into_iter().for_each(|row| matrix.push(row));
        Self { metric, matrix }
    }

    /// The `k` nearest centres of each valid row, nearest first, end to end. `k` is at most their number.
    pub fn nearest(&self, job: &Job, rows: &Rows<'_>, k: usize) -> Result<Vec<u32>> {
        let work = |task: usize, send: &mut dyn FnMut(Vec<u32>) -> Result<()>| {
            let own = task * TASK_ROWS..rows.len().min((task + 1) * TASK_ROWS);
            send(self.search(job, &rows.slice(own), k)?)
        };
        let mut nearest = Vec::with_capacity(rows.len() * k);
        in_order(
            job,
            (rows.len().div_ceil(TASK_ROWS), rows.len()),
            work,
            &mut |found| {
                nearest.extend(found);
                Ok(())
            },
        )?;
        Ok(nearest)
    }

    fn search(&self, job: &Job, rows: &Rows<'_>, k: usize) -> Result<Vec<u32>> {
        let centres = Rows::new([self.matrix.vectors()]);
        let everything = [Group {
            queries: 0..rows.len(),
            rows: 0..centres.len(),
        }];
        let search = Search {
            precision: Precision::Half,
            ..Search::nearest(self.metric, k)
        };
        let mut searcher = Searcher::new(job, centres, search)?;
        let (mut nearest, mut next) = (Vec::with_capacity(rows.len() * k), 0);
        while next < rows.len() {
            let found = searcher.search(rows, &everything, next)?;
            next = found.queries.end;
            nearest.extend(found.matches.iter().flatten().map(|found| found.row as u32));
        }
        Ok(nearest)
    }
}

/// At most `count` of the rows, spread over them however they are sorted.
pub(super) fn even_sample<'a>(rows: &Subset<'a>, count: usize) -> Subset<'a> {
    let spread = Shuffle::new(0..rows.len());
    rows.pick((0..count.min(rows.len())).map(|step| spread.at(step)))
}
