//! Each feature's values into at most 256 bins. Bin 0 is for missing values.

use rayon::prelude::*;

use super::Table;
use crate::Result;
use crate::device::Job;

/// Bins are cut from about this many different rows.
const SAMPLE: usize = 200_000;
/// Rows are hashed in blocks of this many.
const BLOCK: usize = 2_048;
/// A row of bins holds this many features, so that it is one sector of device memory.
pub(super) const LANES: usize = 32;

/// The bins of one feature.
pub(super) struct Bins {
    /// A value's bin is 1 plus the number of these that it exceeds.
    pub cuts: Vec<f64>,
    /// Its values are 0, 1, 2 and so on, each with a bin.
    pub is_categorical: bool,
    /// The least and the greatest value of the sample.
    pub range: Option<(f64, f64)>,
}

impl Bins {
    /// With the bin for missing values.
    pub(super) fn count(&self) -> usize {
        self.cuts.len() + 2
    }

    /// The cuts, padded with infinity so that a search takes a fixed number of steps.
    pub(super) fn padded_cuts(&self) -> [f64; 256] {
        std::array::from_fn(|index| self.cuts.get(index).copied().unwrap_or(f64::INFINITY))
    }
}

/// The bin of each of a few values, searched for side by side.
#[inline(always)]
pub(super) fn bins_of<const N: usize>(cuts: &[f64; 256], values: &[f64; N]) -> [u8; N] {
    let mut below = [0; N];
    for step in [128, 64, 32, 16, 8, 4, 2, 1] {
        for (below, value) in below.iter_mut().zip(values) {
            *below = std::hint::select_unpredictable(
                *value > cuts[(*below + step - 1) % 256],
                *below + step,
                *below,
            );
        }
    }
    std::array::from_fn(|index| {
        if values[index].is_nan() {
            0
        } else {
            below[index] as u8 + 1
        }
    })
}

/// `categories` has the number of categories of each categorical feature.
pub(super) fn find_bins(
    job: &Job,
    table: &Table,
    categories: &[Option<usize>],
    most: usize,
    seed: u64,
) -> Result<Vec<Bins>> {
    let sample = sample(job, table, seed)?;
    let of_feature = |(feature, categories): (usize, &Option<usize>)| {
        job.check()?;
        if let Some(count) = *categories {
            let cuts = (1..count).map(|code| code as f64 - 0.5).collect();
            return Ok(Bins {
                cuts,
                is_categorical: true,
                range: None,
            });
        }
        let values = table.gather(feature, sample.iter().map(|chosen| chosen.0));
        let mut values: Vec<(f64, u64)> = values
            .zip(&sample)
            .map(|(value, chosen)| (value + 0.0, chosen.1))
            .collect();
        values.retain(|value| !value.0.is_nan());
        values.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        values.dedup_by(|next, kept| {
            next.0 == kept.0 && {
                kept.1 += next.1;
                true
            }
        });
        let range = values
            .first()
            .zip(values.last())
            .map(|(first, last)| (first.0, last.0));
        Ok(Bins {
            cuts: cut(&values, most),
            is_categorical: false,
            range,
        })
    };
    categories.par_iter().enumerate().map(of_feature).collect()
}

/// The rows whose hashes are smallest, each with the number of its copies. The choice depends on
/// the rows' values alone, not on their order.
fn sample(job: &Job, table: &Table, seed: u64) -> Result<Vec<(usize, u64)>> {
    let rows = table.rows();
    if rows <= SAMPLE {
        return Ok((0..rows).map(|row| (row, 1)).collect());
    }
    let mut hashes = vec![0u64; rows];
    hashes
        .par_chunks_mut(BLOCK)
        .enumerate()
        .try_for_each(|(block, hashes)| {
            let values = &mut [0.0; BLOCK][..hashes.len()];
            hashes.fill(seed);
            for feature in 0..table.columns() {
                table.read(feature, block * BLOCK, values);
                mix(hashes, values);
            }
            job.check()
        })?;
    // Copies of a row are all in or all out, so data with many needs a wider net.
    let mut limit = u64::MAX / rows as u64 * SAMPLE as u64;
    loop {
        let is_chosen = |(row, &hash): (usize, &u64)| (hash <= limit).then_some((hash, row));
        let mut chosen: Vec<_> = hashes
            .par_iter()
            .enumerate()
            .with_min_len(BLOCK)
            .filter_map(is_chosen)
            .collect();
        chosen.par_sort_unstable();
        let runs = chosen.chunk_by(|a, b| a.0 == b.0);
        let mut sample: Vec<_> = runs.map(|run| (run[0].1, run.len() as u64)).collect();
        if sample.len() >= SAMPLE / 2 || limit == u64::MAX {
            sample.par_sort_unstable();
            return Ok(sample);
        }
        limit = limit.saturating_mul(4);
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
fn mix(hashes: &mut [u64], values: &[f64]) {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    for (hash, value) in hashes.iter_mut().zip(values) {
        let bits = if value.is_nan() {
            1
        } else {
            (value + 0.0).to_bits()
        };
        let mixed = hash.wrapping_add(ODD) ^ bits;
        let mixed = (mixed ^ mixed >> 32).wrapping_mul(ODD);
        *hash = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    }
}

/// Cuts between distinct ascending values, for up to `most` bins of about equal counts. A value
/// that fills a bin by itself gets one, and the others share the rest.
fn cut(values: &[(f64, u64)], most: usize) -> Vec<f64> {
    let total: u64 = values.iter().map(|value| value.1).sum();
    let is_heavy = |value: &(f64, u64)| values.len() <= most || value.1 * most as u64 >= total;
    let mut light_rows: u64 = values
        .iter()
        .filter(|value| !is_heavy(value))
        .map(|value| value.1)
        .sum();
    let mut light_bins =
        most.saturating_sub(values.iter().filter(|value| is_heavy(value)).count()) as u64;
    let (mut cuts, mut filled) = (Vec::new(), 0);
    for pair in values.windows(2) {
        filled += if is_heavy(&pair[0]) { 0 } else { pair[0].1 };
        let is_full = filled * light_bins >= light_rows.max(1);
        if (is_full
            || is_heavy(&pair[0])
            || is_heavy(&pair[1]) && 2 * filled * light_bins >= light_rows)
            && cuts.len() + 1 < most
        {
            cuts.push(between(pair[0].0, pair[1].0));
            light_bins = light_bins.saturating_sub(u64::from(filled > 0));
            light_rows -= std::mem::take(&mut filled);
        }
    }
    cuts
}

/// A finite threshold that `low` does not exceed and `high` does, or as near as there is one.
fn between(low: f64, high: f64) -> f64 {
    let middle = low.midpoint(high);
    if middle.is_finite() && middle < high {
        middle
    } else {
        low.max(f64::MIN)
    }
}
