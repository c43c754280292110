//! One group whose result is read again and again as rows come and go: a window frame, or the
//! distinct values of a group. It runs on the CPU, as each step is a few rows.

use super::domain::{Key, read_key, write_key};
use super::knots::{Knot, MIDDLE};
use super::merge::Merge;
use super::multiset::Multiset;
use super::piles::Piles;
use super::query::write_percentiles;
use super::spec::add_weight;
use super::state::damaged;
use super::{Digest, Output, Rows, Spec, State, States};
use crate::Result;
use crate::device::{Job, Placement};

/// Which rows a [`Frame`] keeps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Retention {
    /// All, so that they can be removed.
    All,
    /// All, with copies counted once.
    Distinct,
    /// The latest. Older ones are cut into digests, and none can be removed.
    Recent,
}

pub struct Frame {
    spec: Spec,
    retention: Retention,
    rows: Multiset,
    older: Piles,
    older_rows: u64,
    /// The sum of `older`, kept between reads.
    summary: Option<Digest>,
}

impl Frame {
    pub fn new(spec: Spec, retention: Retention) -> Self {
        Self {
            spec,
            retention,
            rows: Multiset::new(retention == Retention::Distinct),
            older: Piles::default(),
            older_rows: 0,
            summary: None,
        }
    }

    pub fn insert(&mut self, rows: Rows) -> Result<()> {
        let domain = self.spec.domain;
        for (index, value) in rows.values.chunks_exact(domain.words()).enumerate() {
            self.insert_one(
                domain.key(value),
                rows.weights.map_or(1, |weights| weights[index]),
            )?;
        }
        Ok(())
    }

    pub fn remove(&mut self, rows: Rows) {
        let domain = self.spec.domain;
        for (index, value) in rows.values.chunks_exact(domain.words()).enumerate() {
            self.rows.remove(
                domain.key(value),
                rows.weights.map_or(1, |weights| weights[index]),
            );
        }
    }

    pub fn insert_digest(&mut self, digest: Digest) -> Result<()> {
        add_weight(self.older_rows + self.rows.rows(), digest.count())?;
        self.older_rows += digest.count();
        self.summary = None;
        self.older.add(0, digest);
        self.older.settle(&Job::on(Placement::Cpu), &self.spec, 1)
    }

    /// Adds the state of a collector or of another frame.
    pub fn insert_state(&mut self, state: &[u64]) -> Result<()> {
        let layout = self.spec.layout();
        match State::parse(self.spec.domain, state)? {
            State::Empty => Ok(()),
            State::Answer(_) => Err(damaged()),
            State::Parts { rows, digests } => {
                for row in rows.chunks_exact(layout.words()) {
                    let (key, weight) = row.split_at(layout.key_words);
                    self.insert_one(read_key(key), weight.first().copied().unwrap_or(1))?;
                }
                digests
                    .into_iter()
                    .try_for_each(|digest| self.insert_digest(digest))
            }
        }
    }

    /// The state of a frame of distinct rows, as one group.
    pub fn distinct_state(&self) -> States {
        let mut rows = Vec::new();
        for item in self.rows.items() {
            write_key(item.key, self.spec.domain.words(), &mut rows);
            rows.extend(self.spec.weighted.then_some(item.weight));
        }
        let mut states = States::with_capacity(1, rows.len() + 1);
        states.push_parts(&rows, []);
        states
    }

    /// The result so far, as one finished group.
    pub fn result(&mut self) -> Result<States> {
        let mut states = States::with_capacity(1, self.spec.answer_words() + 1);
        let mut values = Vec::new();
        match &self.spec.output {
            _ if self.rows.rows() + self.older_rows == 0 => states.push(&[]),
            Output::Digest => {
                let sources = self.older.digests(0).cloned().chain(self.exact()).collect();
                states.push_digests(Digest::merge(sources)?.as_ref());
            }
            Output::Percentiles(fractions) if self.older_rows == 0 => {
                let key_at = |rank| self.rows.key_at(rank);
                write_percentiles(
                    self.spec.domain,
                    fractions,
                    self.rows.rows(),
                    key_at,
                    &mut values,
                );
                states.push_answer(&values);
            }
            Output::Percentiles(fractions) => {
                let summary = self.summary.get_or_insert_with(|| {
                    let sources = self.older.digests(0).cloned().collect();
                    Merge::new(sources, self.spec.fineness(2)).on_cpu(false)
                });
                let key_at = |rank| key_of_both(&self.rows, summary, rank);
                let count = self.rows.rows() + self.older_rows;
                write_percentiles(self.spec.domain, fractions, count, key_at, &mut values);
                states.push_answer(&values);
            }
        }
        Ok(states)
    }

    pub fn size(&self) -> usize {
        self.rows.heap_bytes()
            + self.older.bytes()
            + self.summary.as_ref().map_or(0, Digest::heap_bytes)
    }

    fn insert_one(&mut self, key: Key, weight: u64) -> Result<()> {
        add_weight(self.older_rows + self.rows.rows(), weight)?;
        self.rows.insert(key, weight);
        if self.retention == Retention::Recent
            && self.rows.len() >= self.spec.resolution(0) as usize
            && let Some(digest) = self.exact()
        {
            self.rows = Multiset::new(false);
            self.insert_digest(digest)?;
        }
        Ok(())
    }

    /// The kept rows as a digest with a knot for each value.
    fn exact(&self) -> Option<Digest> {
        let mut digest = Digest::empty(self.spec.domain, self.spec.centroids, self.rows.len());
        let (mut below, mut upto) = (0, 0);
        let mut items = self.rows.items().peekable();
        while let Some(item) = items.next() {
            upto += self.rows.rows_of(item);
            if items.peek().is_none_or(|next| next.key != item.key) {
                digest.push(Knot {
                    key: item.key,
                    below,
                    upto,
                    centre: MIDDLE,
                });
                below = upto;
            }
        }
        (upto > 0).then_some(digest)
    }
}

/// The key of the row with `rank` before it, among the recent rows and the older ones together.
fn key_of_both(recent: &Multiset, older: &Digest, rank: u64) -> Key {
    // Bisects on how many of the first `rank + 1` rows are recent.
    let (mut low, mut high) = (
        (rank + 1).saturating_sub(older.count()),
        recent.rows().min(rank + 1),
    );
    while low < high {
        let taken = low.midpoint(high);
        match recent.key_at(taken) < older.key_at(rank - taken) {
            true => low = taken + 1,
            false => high = taken,
        }
    }
    let last_recent = low.checked_sub(1).map(|rank| recent.key_at(rank));
    let last_older = rank.checked_sub(low).map(|rank| older.key_at(rank));
    last_recent.max(last_older).unwrap_or_default()
}
