//! The digest: a piecewise-linear count of rows by value.
//!
//! A knot is a value that occurred, with the rows below it and the rows equal to it. The rows in
//! the gap between two knots are taken to be evenly spread. In a t-digest's terms each knot and
//! each gap is a centroid, whose least and greatest values are known.

use super::domain::{Domain, Key, read_key, write_key};
use super::spec::{CENTROIDS, add_weight};
use crate::{Error, Result};

/// A summary of at least one row.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest {
    /// For each knot: the key, `below`, `upto` and the bits of `centre`.
    pub(super) words: Vec<u64>,
    pub(super) centroids: u32,
    /// How many times its rows have been merged.
    pub(super) level: u8,
    pub(super) domain: Domain,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Knot {
    pub key: Key,
    /// The rows with a smaller key.
    pub below: u64,
    /// The rows with this key or a smaller one.
    pub upto: u64,
    /// The mean of the gap after this knot, as a fraction of the way to the next.
    pub centre: f64,
}

/// A knot as it is stored, without its value.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Entry {
    /// The rows equal to the value.
    pub count: u64,
    /// The rows between it and the next value.
    pub gap_count: u64,
    /// Their mean, as a fraction of the way to the next value.
    pub gap_centre: f64,
}

/// The centre of an empty gap, and of one that nobody measured.
pub(super) const MIDDLE: f64 = 0.5;

pub(super) const fn knot_words(domain: Domain) -> usize {
    domain.words() + 3
}

impl Digest {
    pub(super) fn empty(domain: Domain, centroids: u32, capacity: usize) -> Self {
        Self {
            words: Vec::with_capacity(capacity * knot_words(domain)),
            centroids,
            level: 0,
            domain,
        }
    }

    /// Checks and assembles a stored digest. There must be an entry for each value.
    pub fn from_entries(
        domain: Domain,
        centroids: i64,
        values: &[u64],
        entries: impl IntoIterator<Item = Entry>,
    ) -> Result<Self> {
        let centroids = u32::try_from(centroids)
            .ok()
            .filter(|count| CENTROIDS.contains(count));
        let centroids =
            centroids.ok_or_else(|| malformed("its centroids are not from 10 to 10000"))?;
        let mut digest = Self::empty(domain, centroids, values.len() / domain.words());
        let (mut below, mut previous) = (0, None);
        for (value, entry) in values.chunks_exact(domain.words()).zip(entries) {
            let key = domain.key(value);
            if previous.replace(key) >= Some(key) {
                return Err(malformed("its values do not ascend"));
            } else if entry.count == 0 {
                return Err(malformed("a value has a count of 0"));
            } else if !(0.0..=1.0).contains(&entry.gap_centre) {
                return Err(malformed("a gap's centre is not from 0 to 1"));
            }
            let upto = add_weight(below, entry.count)?;
            let centre = entry.gap_centre;
            digest.push(Knot {
                key,
                below,
                upto,
                centre,
            });
            below = add_weight(upto, entry.gap_count)?;
        }
        match previous {
            None => Err(malformed("it has no values")),
            Some(_) if below != digest.count() => {
                Err(malformed("it has rows after its last value"))
            }
            Some(_) => Ok(digest),
        }
    }

    /// Appends the value of each knot.
    pub fn write_values(&self, values: &mut Vec<u64>) {
        self.knots()
            .for_each(|knot| self.domain.decode(knot.key, values));
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.knots().enumerate().map(|(index, knot)| Entry {
            count: knot.upto - knot.below,
            gap_count: self.gap(index),
            gap_centre: knot.centre,
        })
    }

    /// The number of rows, with their weights.
    pub fn count(&self) -> u64 {
        self.knot(self.len() - 1).upto
    }

    pub fn centroids(&self) -> u32 {
        self.centroids
    }

    pub fn heap_bytes(&self) -> usize {
        self.words.capacity() * 8
    }

    pub(super) fn len(&self) -> usize {
        self.words.len() / knot_words(self.domain)
    }

    #[inline]
    pub(super) fn key(&self, index: usize) -> Key {
        read_key(&self.words[index * knot_words(self.domain)..][..self.domain.words()])
    }

    #[inline]
    pub(super) fn knot(&self, index: usize) -> Knot {
        let stride = knot_words(self.domain);
        let (key, rest) = self.words[index * stride..][..stride].split_at(stride - 3);
        Knot {
            key: read_key(key),
            below: rest[0],
            upto: rest[1],
            centre: f64::from_bits(rest[2]),
        }
    }

    pub(super) fn knots(&self) -> impl Iterator<Item = Knot> {
        (0..self.len()).map(|index| self.knot(index))
    }

    /// The rows between a knot and the next.
    pub(super) fn gap(&self, index: usize) -> u64 {
        match (index + 2) * knot_words(self.domain) <= self.words.len() {
            true => self.knot(index + 1).below - self.knot(index).upto,
            false => 0,
        }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, knot: Knot) {
        write_key(knot.key, self.domain.words(), &mut self.words);
        self.words
            .extend([knot.below, knot.upto, knot.centre.to_bits()]);
    }

    /// The rows up to and including `key`, given how many knots are.
    #[inline]
    pub(super) fn rows_upto(&self, key: Key, knots_upto: usize) -> u64 {
        let Some(index) = knots_upto.checked_sub(1) else {
            return 0;
        };
        let (knot, gap) = (self.knot(index), self.gap(index));
        if gap == 0 || knot.key == key {
            return knot.upto;
        }
        knot.upto
            + spread(
                gap,
                self.domain.fraction(knot.key, self.key(index + 1), key),
            )
    }
}

/// How many of a gap's evenly spread rows lie in its first `fraction`.
#[inline]
pub(super) fn spread(gap: u64, fraction: f64) -> u64 {
    // Counts fit 63 bits, and signed conversions are single instructions.
    ((fraction * (gap + 1) as i64 as f64) as i64 as u64).min(gap)
}

/// The first index in `range` at which `before` is false. It must be true, then false.
#[inline]
pub(super) fn partition_point(
    range: std::ops::Range<usize>,
    before: impl Fn(usize) -> bool,
) -> usize {
    let (mut low, mut high) = (range.start, range.end);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if before(middle) {
            (middle + 1, high)
        } else {
            (low, middle)
        };
    }
    low
}

pub(super) fn malformed(cause: &str) -> Error {
    Error::Invalid(format!("malformed digest: {cause}"))
}
