//! The ends of a collector: partial states for a later stage, or the results.

use rayon::prelude::*;

use super::cut::Cut;
use super::merge::{Merge, merge_all};
use super::query::write_percentiles_of_sum;
use super::spec::add_weight;
use super::state::damaged;
use super::store::{Plan, Reduced, Store, Task};
use super::{Collector, Output, States};
use crate::Result;

/// Fewer digests than this are read sooner on one thread than handed out.
const PARALLEL_DIGESTS: usize = 200;

/// The results of all groups.
pub struct Finished {
    /// Each is empty, an answer, or a single digest.
    pub states: States,
    /// The groups whose last step ran on each device.
    pub groups_on_gpu: usize,
    pub groups_on_cpu: usize,
}

impl Collector {
    /// The state of each of `groups` groups.
    pub fn into_states(mut self, groups: usize) -> Result<States> {
        self.grow(groups)?;
        // A collector of states gives them out again only to spill.
        let was_patient = std::mem::replace(&mut self.patience, 1) > 1;
        let mut store = self.drain()?;
        store.cut_heavy(self.groups, self.heavy(), 0)?;
        if was_patient {
            store.piles.reconsider();
        }
        self.states(store)
    }

    /// As [`finish`](Self::finish), but gives states, to be merged with those of other processes.
    /// They are to be sent, so a group is cut as soon as its digest is no larger than its rows.
    pub fn merge(mut self, others: Vec<Self>, groups: usize) -> Result<States> {
        let mut store = self.absorb(others, groups)?;
        store.cut_last(self.groups, self.lightest_cut())?;
        self.states(store)
    }

    fn states(&self, mut store: Store) -> Result<States> {
        store.piles.settle(&store.job, &store.spec, 1)?;
        store.pieces.move_to_host(&store.spec, self.groups)?;
        let stride = store.spec.layout().words();
        let words = store.pieces.rows(&store.spec) * stride + store.piles.bytes() / 8;
        let mut states =
            States::with_capacity(self.groups, words + self.answers.len() + self.groups);
        let answers = Answers::new(
            self.groups,
            store.spec.answer_words(),
            [(&self.answered, &self.answers)],
        )?;
        // What was kept is one piece, in order of group.
        let kept = store.pieces.host.first();
        let (mut rest, ids) = kept.map_or((&[][..], vec![]), |piece| (piece.words(), piece.ids()));
        let runs = ids.chunk_by(|a, b| a == b).map(|ids| {
            let rows;
            (rows, rest) = rest.split_at(ids.len() * stride);
            (ids[0], rows)
        });
        let mut runs = runs.peekable();
        for group in 0..self.groups as u32 {
            let rows = runs.next_if(|run| run.0 == group).map(|run| run.1);
            match answers.get(group as usize) {
                Some(values) => states.push_answer(values),
                None => states.push_parts(rows.unwrap_or_default(), store.piles.digests(group)),
            }
        }
        Ok(states)
    }

    /// One store with the rows and digests of all.
    fn absorb(&mut self, others: Vec<Self>, groups: usize) -> Result<Store> {
        self.grow(groups)?;
        let mut store = self.drain()?;
        for mut other in others {
            let mut part = other.drain()?;
            self.weight = add_weight(self.weight, other.weight)?;
            self.grow(other.groups)?;
            self.answered.append(&mut other.answered);
            self.answers.append(&mut other.answers);
            store.pieces.absorb(part.pieces);
            store.piles.absorb(part.piles);
            store.stream = store.stream.or(part.stream.take());
            store.overflowed |= part.overflowed;
        }
        if store.overflowed {
            store.leave_gpu();
        }
        Ok(store)
    }

    /// The results of `groups` groups, from this collector and others that share its ids. This
    /// blocks, and uses all threads.
    pub fn finish(mut self, others: Vec<Self>, groups: usize) -> Result<Finished> {
        let mut store = self.absorb(others, groups)?;
        let mut is_piled = vec![false; self.groups];
        store
            .piles
            .groups()
            .for_each(|group| is_piled[group as usize] = true);
        let (fine, centroids) = (Task::Cut(store.level_cut()), store.spec.centroids);
        let whole = match store.spec.output {
            Output::Percentiles(_) => Task::Answer,
            Output::Digest => Task::Cut(Cut {
                centroids,
                resolution: centroids,
            }),
        };
        let task = |group, _| if is_piled[group] { fine } else { whole };
        let plan = Plan {
            groups: self.groups,
            task: &task,
            worth: 0,
            is_last: true,
        };
        let mut reduced = store.reduce(&plan)?;
        for (group, digest) in reduced
            .digests
            .extract_if(.., |(group, _)| is_piled[*group as usize])
        {
            store.piles.add(group, digest);
        }

        let (direct, was_on_gpu) = (
            reduced.digests.len() + reduced.answered.len(),
            store.stream.is_some(),
        );
        let piled = store.piles.groups().count();
        let (states, merged_on_gpu) = match store.spec.output {
            Output::Percentiles(_) => (self.percentiles(store, &reduced)?, 0),
            Output::Digest => digests(store, reduced, self.groups)?,
        };
        let groups_on_gpu = merged_on_gpu + if was_on_gpu { direct } else { 0 };
        Ok(Finished {
            states,
            groups_on_gpu,
            groups_on_cpu: direct + piled - groups_on_gpu,
        })
    }

    fn percentiles(&self, store: Store, reduced: &Reduced) -> Result<States> {
        let (spec, piles) = (&store.spec, &store.piles);
        let piled: Vec<u32> = piles.groups().collect();
        let read = |&group: &u32| {
            let (digests, mut values) = (piles.digests(group).collect::<Vec<_>>(), Vec::new());
            write_percentiles_of_sum(&digests, spec.fractions(), &mut values);
            values
        };
        let count: usize = piled
            .iter()
            .map(|&group| piles.digests(group).count())
            .sum();
        let from_digests: Vec<u64> = match piled.len() > 1 && count >= PARALLEL_DIGESTS {
            true => piled.par_iter().flat_map_iter(read).collect(),
            false => piled.iter().flat_map(read).collect(),
        };
        let lists = [
            (&self.answered, &self.answers),
            (&reduced.answered, &reduced.answers),
            (&piled, &from_digests),
        ];
        let answers = Answers::new(self.groups, spec.answer_words(), lists)?;
        let mut states =
            States::with_capacity(self.groups, self.groups * (spec.answer_words() + 1));
        for group in 0..self.groups {
            match answers.get(group) {
                Some(values) => states.push_answer(values),
                None => states.push(&[]),
            }
        }
        Ok(states)
    }
}

/// The digest of each group, and how many the GPU merged.
fn digests(store: Store, reduced: Reduced, groups: usize) -> Result<(States, usize)> {
    let merge = |(group, sources)| (group, Merge::new(sources, 1));
    let (piled, merges): (Vec<u32>, Vec<Merge>) = store.piles.into_groups().map(merge).unzip();
    let (merged, on_gpu) = merge_all(&store.job, merges, true)?;
    let mut all = reduced.digests;
    all.extend(piled.into_iter().zip(merged));
    all.sort_by_key(|(group, _)| *group);
    let words = all.iter().map(|(_, digest)| digest.words.len() + 3).sum();
    let mut states = States::with_capacity(groups, words);
    let mut all = all.into_iter().peekable();
    for group in 0..groups as u32 {
        let digest = all.next_if(|next| next.0 == group).map(|next| next.1);
        states.push_digests(digest.as_ref());
    }
    Ok((states, on_gpu))
}

/// Percentiles by group, gathered from lists in any order.
struct Answers {
    words: usize,
    is_present: Vec<bool>,
    values: Vec<u64>,
}

impl Answers {
    fn new<const N: usize>(
        groups: usize,
        words: usize,
        lists: [(&Vec<u32>, &Vec<u64>); N],
    ) -> Result<Self> {
        let groups = if lists.iter().all(|list| list.0.is_empty()) {
            0
        } else {
            groups
        };
        let (mut is_present, mut values) = (vec![false; groups], vec![0; groups * words]);
        for (members, answers) in lists {
            for (index, &group) in members.iter().enumerate() {
                // A finished group has no other rows anywhere.
                if std::mem::replace(&mut is_present[group as usize], true) {
                    return Err(damaged());
                }
                values[group as usize * words..][..words]
                    .copy_from_slice(&answers[index * words..][..words]);
            }
        }
        Ok(Self {
            words,
            is_present,
            values,
        })
    }

    fn get(&self, group: usize) -> Option<&[u64]> {
        let values = || &self.values[group * self.words..][..self.words];
        self.is_present.get(group)?.then(values)
    }
}
