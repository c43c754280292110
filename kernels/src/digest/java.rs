//! The verbose encoding of the reference t-digest's `MergingDigest`. All of it is big-endian:
//! the integer 1; the doubles min, max and compression; an integer n; and n pairs of doubles,
//! weight then mean.

use super::domain::lerp;
use super::knots::{MIDDLE, malformed};
use super::{CENTROIDS, Digest, Domain, Entry};
use crate::{Error, Result};

const VERBOSE: i32 = 1;
const HEADER_BYTES: usize = 32;
/// A writer's rounding can put a mean outside its extremes by this much of their size.
const ROUNDING: f64 = 1e-9;

#[derive(Clone, Copy)]
struct Centroid {
    mean: f64,
    weight: u64,
}

impl Digest {
    /// The bytes, with every value divided by `unit`.
    pub fn to_java_bytes(&self, unit: f64) -> Result<Vec<u8>> {
        let value = |index| self.domain.to_f64(self.key(index)) / unit;
        let (min, max) = (value(0), value(self.len() - 1));
        if !(min.is_finite() && max.is_finite()) {
            let cause = "the digest holds NaN or an infinity, which the bytes cannot";
            return Err(Error::Invalid(cause.into()));
        }
        let mut centroids = Vec::new();
        for (index, entry) in self.entries().enumerate() {
            // Readers spread a centroid towards its neighbours. Single rows at its ends pin a run.
            let run = [1, entry.count.saturating_sub(2), u64::from(entry.count > 1)];
            centroids.extend(run.map(|weight| (weight, value(index))));
            if entry.gap_count > 0 {
                let mean = lerp(value(index), value(index + 1), entry.gap_centre);
                centroids.push((entry.gap_count, mean));
            }
        }
        centroids.retain(|centroid| centroid.0 > 0);
        // Java refuses more than 2 x compression + 10 centroids.
        let compression = (self.centroids as usize).max(centroids.len() / 2) as f64;
        let mut bytes = VERBOSE.to_be_bytes().to_vec();
        bytes.extend([min, max, compression].map(f64::to_be_bytes).as_flattened());
        bytes.extend((centroids.len() as i32).to_be_bytes());
        for (weight, mean) in centroids {
            bytes.extend([weight as f64, mean].map(f64::to_be_bytes).as_flattened());
        }
        Ok(bytes)
    }

    /// The digest of floats that the bytes hold, or none if they hold no rows.
    pub fn from_java_bytes(bytes: &[u8]) -> Result<Option<Self>> {
        let Some((header, body)) = bytes.split_first_chunk::<HEADER_BYTES>() else {
            return Err(malformed("its bytes are shorter than a header"));
        };
        let integer = |at: usize| i32::from_be_bytes(std::array::from_fn(|i| header[at + i]));
        let [min, max, compression] = [0, 1, 2].map(|index| double(&header[4..], index));
        if integer(0) != VERBOSE {
            return Err(malformed(
                "its bytes are not in the verbose encoding of MergingDigest.asBytes",
            ));
        } else if i64::from(integer(28)) * 16 != body.len() as i64 {
            let (claimed, held) = (integer(28), body.len());
            return Err(malformed(&format!(
                "it claims {claimed} centroids but has {held} bytes for them"
            )));
        } else if body.is_empty() {
            return Ok(None);
        } else if !(min.is_finite() && max.is_finite() && min <= max && compression > 0.0) {
            return Err(malformed(
                "its minimum, maximum or compression is impossible",
            ));
        }
        let centroids = with_extremes(read_centroids(body, min, max)?, min, max);
        let (values, entries) = to_entries(&centroids)?;
        let size = (compression as u32).clamp(*CENTROIDS.start(), *CENTROIDS.end());
        Self::from_entries(Domain::Float, size.into(), &values, entries).map(Some)
    }
}

fn double(bytes: &[u8], index: usize) -> f64 {
    f64::from_be_bytes(bytes.as_chunks().0[index])
}

fn read_centroids(body: &[u8], min: f64, max: f64) -> Result<Vec<Centroid>> {
    let slack = ROUNDING * min.abs().max(max.abs());
    let mut previous = min;
    let read = |pair: &[u8]| {
        let (weight, mean) = (double(pair, 0), double(pair, 1));
        if !(weight >= 1.0 && weight < i64::MAX as f64 && weight.fract() == 0.0) {
            return Err(malformed(&format!(
                "the weight {weight} is not a positive whole number"
            )));
        } else if !(mean >= previous - slack && mean <= max + slack) {
            return Err(malformed(
                "its means do not ascend from its minimum to its maximum",
            ));
        }
        previous = mean.clamp(previous, max);
        Ok(Centroid {
            mean: previous,
            weight: weight as u64,
        })
    };
    body.chunks_exact(16).map(read).collect()
}

/// Gives each extreme a row of its own, taken from the centroid that holds it.
fn with_extremes(mut centroids: Vec<Centroid>, min: f64, max: f64) -> Vec<Centroid> {
    let last = centroids.len() - 1;
    let hides = |centroid: Centroid, extreme| centroid.weight > 1 && centroid.mean != extreme;
    let (hides_min, hides_max) = (hides(centroids[0], min), hides(centroids[last], max));
    if hides_max {
        centroids[last].weight -= 1;
        centroids.push(Centroid {
            mean: max,
            weight: 1,
        });
    }
    if hides_min {
        centroids[0].weight -= 1;
        centroids.insert(
            0,
            Centroid {
                mean: min,
                weight: 1,
            },
        );
    }
    centroids.retain(|centroid| centroid.weight > 0);
    centroids
}

/// A knot at each mean. A centroid that may be spread has half its rows on either side.
fn to_entries(centroids: &[Centroid]) -> Result<(Vec<u64>, Vec<Entry>)> {
    let runs: Vec<_> = centroids.chunk_by(|a, b| a.mean == b.mean).collect();
    let mut entries: Vec<Entry> = Vec::with_capacity(runs.len());
    for (index, run) in runs.iter().enumerate() {
        let mut weights = run.iter().map(|centroid| centroid.weight);
        let weight = weights.try_fold(0, super::spec::add_weight)?;
        let is_point = run.len() > 1 || index == 0 || index == runs.len() - 1;
        let spread = if is_point { 0 } else { weight - 1 };
        if let Some(previous) = entries.last_mut() {
            previous.gap_count += spread / 2;
        }
        entries.push(Entry {
            count: weight - spread,
            gap_count: spread - spread / 2,
            gap_centre: MIDDLE,
        });
    }
    Ok((
        runs.iter().map(|run| run[0].mean.to_bits()).collect(),
        entries,
    ))
}
