//! A group's progress as a list of words, which DataFusion can exchange and spill.
//!
//! A group with no rows has no words. A finished one has [`ANSWER`], then its percentiles. Any
//! other has the number of words of its uncut rows, those rows, and then for each digest a word
//! with its centroids and level, the number of its words, and those words.

use super::knots::knot_words;
use super::{Digest, Domain};
use crate::{Error, Result};

const ANSWER: u64 = u64::MAX;

/// The states of consecutive groups. State i is `words[offsets[i]..offsets[i + 1]]`.
#[derive(Debug, Clone)]
pub struct States {
    pub offsets: Vec<i64>,
    pub words: Vec<u64>,
}

/// One group's state, taken apart.
pub enum State<'a> {
    Empty,
    /// The words of the percentiles.
    Answer(&'a [u64]),
    Parts {
        rows: &'a [u64],
        digests: Vec<Digest>,
    },
}

impl States {
    pub fn with_capacity(groups: usize, words: usize) -> Self {
        let mut offsets = Vec::with_capacity(groups + 1);
        offsets.push(0);
        let words = Vec::with_capacity(words);
        Self { offsets, words }
    }

    pub fn groups(&self) -> usize {
        self.offsets.len() - 1
    }

    pub fn get(&self, group: usize) -> &[u64] {
        &self.words[self.offsets[group] as usize..self.offsets[group + 1] as usize]
    }

    /// Adds a state as it is.
    pub fn push(&mut self, state: &[u64]) {
        self.words.extend_from_slice(state);
        self.offsets.push(self.words.len() as i64);
    }

    pub fn push_answer(&mut self, values: &[u64]) {
        self.words.push(ANSWER);
        self.push(values);
    }

    /// Adds the state of a group that is just these digests.
    pub fn push_digests<'a>(&mut self, digests: impl IntoIterator<Item = &'a Digest>) {
        self.push_parts(&[], digests);
    }

    /// A copy of some of the states.
    pub fn slice(&self, groups: std::ops::Range<usize>) -> Self {
        let (start, end) = (self.offsets[groups.start], self.offsets[groups.end]);
        let offsets = &self.offsets[groups.start..=groups.end];
        Self {
            offsets: offsets.iter().map(|offset| offset - start).collect(),
            words: self.words[start as usize..end as usize].to_vec(),
        }
    }

    pub(super) fn push_parts<'a>(
        &mut self,
        rows: &[u64],
        digests: impl IntoIterator<Item = &'a Digest>,
    ) {
        let mut digests = digests.into_iter().peekable();
        if !rows.is_empty() || digests.peek().is_some() {
            self.words.push(rows.len() as u64);
            self.words.extend_from_slice(rows);
        }
        for digest in digests {
            let header = u64::from(digest.centroids) << 8 | u64::from(digest.level);
            self.words.extend([header, digest.words.len() as u64]);
            self.words.extend_from_slice(&digest.words);
        }
        self.push(&[]);
    }
}

impl<'a> State<'a> {
    /// The words of the percentiles, if the group is finished.
    #[inline]
    pub fn answer_in(words: &[u64]) -> Option<&[u64]> {
        words.strip_prefix(&[ANSWER])
    }

    #[inline]
    pub fn parse(domain: Domain, words: &'a [u64]) -> Result<Self> {
        let (rows, mut rest) = match words {
            [] => return Ok(Self::Empty),
            [ANSWER, values @ ..] => return Ok(Self::Answer(values)),
            _ => take_counted(words)?,
        };
        let mut digests = Vec::new();
        while let [header, counted @ ..] = rest {
            let words;
            (words, rest) = take_counted(counted)?;
            if words.is_empty() || !words.len().is_multiple_of(knot_words(domain)) {
                return Err(damaged());
            }
            digests.push(Digest {
                words: words.to_vec(),
                centroids: (header >> 8) as u32,
                level: *header as u8,
                domain,
            });
        }
        Ok(Self::Parts { rows, digests })
    }
}

fn take_counted(words: &[u64]) -> Result<(&[u64], &[u64])> {
    let (&count, rest) = words.split_first().ok_or_else(damaged)?;
    rest.split_at_checked(count as usize).ok_or_else(damaged)
}

pub(super) fn damaged() -> Error {
    Error::Invalid("the state of a percentile aggregate is damaged".into())
}
