//! Giving a collector the work of others: stored digests and partial states.

use super::intake::Incoming;
use super::spec::add_weight;
use super::state::damaged;
use super::{Collector, Digest, Rows, Spec, State, States};
use crate::Result;

/// States arrive in no fixed order. A collector of states cuts and merges this many times later,
/// so that with up to this many partitions only its last step does, which ignores order.
const PATIENCE: usize = 64;

impl Collector {
    /// Adds stored digests, each with its group.
    pub fn push_digests(&mut self, digests: Vec<(u32, Digest)>, groups: usize) -> Result<()> {
        self.grow(groups)?;
        if digests.is_empty() {
            return Ok(());
        }
        let mut counts = digests.iter().map(|(_, digest)| digest.count());
        self.weight = counts.try_fold(self.weight, add_weight)?;
        let mut store = self.take_store()?;
        digests
            .into_iter()
            .for_each(|(group, digest)| store.piles.add(group, digest));
        store.piles.settle(&self.job, &self.spec, self.patience)?;
        self.put_store(store);
        Ok(())
    }

    /// Adds the states of other collectors, each with its group.
    pub fn push_states<'a>(
        &mut self,
        states: impl Iterator<Item = (u32, &'a [u64])>,
        groups: usize,
    ) -> Result<()> {
        let states: Vec<_> = states.collect();
        // More states than partitions could send mean that memory was short, and order no longer matters.
        self.states_seen += states.len();
        let is_pressed = self.states_seen > PATIENCE * groups;
        self.patience = if is_pressed { 1 } else { PATIENCE };
        self.resume(states.into_iter(), groups)?;
        if is_pressed && self.in_round >= self.heavy() {
            self.end_round()
        } else {
            Ok(())
        }
    }

    /// Takes back states that this partition gave out, each with its group.
    pub fn resume<'a>(
        &mut self,
        states: impl Iterator<Item = (u32, &'a [u64])>,
        groups: usize,
    ) -> Result<()> {
        let stride = self.spec.layout().words();
        let (mut words, mut ids, mut all_digests) = (Vec::new(), Vec::new(), Vec::new());
        for (group, state) in states {
            match State::parse(self.spec.domain, state)? {
                State::Empty => {}
                State::Answer(values) if values.len() == self.spec.answer_words() => {
                    self.answered.push(group);
                    self.answers.extend_from_slice(values);
                }
                State::Parts { rows, digests } if rows.len().is_multiple_of(stride) => {
                    words.extend_from_slice(rows);
                    ids.resize(words.len() / stride, group);
                    all_digests.extend(digests.into_iter().map(|digest| (group, digest)));
                }
                _ => return Err(damaged()),
            }
        }
        let weight = |row: &[u64]| {
            if self.spec.weighted {
                row[stride - 1]
            } else {
                1
            }
        };
        self.weight = words
            .chunks_exact(stride)
            .map(weight)
            .try_fold(self.weight, add_weight)?;
        self.take_in(ids.len(), &ids, groups, Incoming::Encoded(&words))?;
        self.push_digests(all_digests, groups)
    }

    /// The state of each row as a group of its own. Those not `present` are absent from `rows`.
    pub fn states_of_rows(spec: &Spec, rows: Rows, present: impl Iterator<Item = bool>) -> States {
        let stride = spec.layout().words();
        let mut words = vec![0; rows.values.len() / spec.domain.words() * stride];
        spec.domain.encode(rows.values, rows.weights, &mut words);
        let mut states = States::with_capacity(present.size_hint().0, 2 * words.len());
        let mut rows = words.chunks_exact(stride);
        for is_present in present {
            let row = is_present.then(|| rows.next()).flatten();
            states.push_parts(row.unwrap_or_default(), []);
        }
        states
    }
}
