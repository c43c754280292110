//! The walk on the CPU, which reads rows as they were given. `gpu/walk.cu` takes the same steps.

use super::{DEGREE, Walk};
use crate::Result;
use crate::index::layout::NONE;
use crate::index::plan::Searching;
use crate::neighbors::Match;
use crate::primitives::prefetch;
use crate::vectors::Values;

/// Rows are asked for this many bytes ahead of their use.
const AHEAD_BYTES: usize = 4096;

/// What a thread keeps from query to query.
#[derive(Default)]
pub(crate) struct Walker<'a> {
    /// A bit for each column, and the columns whose bits are set.
    met: Vec<u64>,
    log: Vec<u32>,
    fresh: Vec<(u32, Values<'a>)>,
    arrivals: Vec<Entry>,
    list: Vec<Entry>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Entry {
    distance: f64,
    column: u32,
    was_parent: bool,
}

impl<'a> Walker<'a> {
    /// The matches of a valid query that starts from `lists`, unless its window lacks k eligible rows.
    pub(in crate::index) fn walk(
        &mut self,
        searching: &Searching<'a>,
        walk: &Walk<'_>,
        (number, query): (usize, Values<'_>),
        lists: &[u32],
    ) -> Result<Option<Vec<Match>>> {
        let (layout, search) = (&searching.index.layout, &searching.request.search);
        self.met.resize(layout.rows.len().div_ceil(64), 0);
        (self.log.drain(..)).for_each(|column| self.met[column as usize / 64] = 0);
        self.list.clear();
        if let Some(hidden) = walk.hidden {
            self.meet(hidden[number]);
        }
        let (mut first, each) = (self.log.len(), walk.parents() * DEGREE / lists.len());
        for column in lists
            .iter()
            .flat_map(|&list| layout.columns(list as usize).take(each))
        {
            if layout.rows[column] != NONE {
                self.meet(column as u32);
            }
        }
        let mut parents = Vec::new();
        loop {
            self.score(searching, query, first, walk.size)?;
            let waiting = self.list.iter_mut().filter(|entry| !entry.was_parent);
            for entry in waiting.take(walk.parents()) {
                entry.was_parent = true;
                parents.push(&walk.links.columns[entry.column as usize]);
            }
            if parents.is_empty() {
                break;
            }
            (parents.iter().flat_map(|links| links.chunks(16)))
                .for_each(|line| prefetch(line.as_ptr()));
            first = self.log.len();
            (parents.drain(..).flatten()).for_each(|&column| self.meet(column));
        }

        let window = self.list.iter().take(walk.window).map(|entry| Match {
            distance: entry.distance,
            row: layout.rows[entry.column as usize] as usize,
        });
        let is_eligible =
            |found: &Match| (searching.filter).is_none_or(|filter| filter.contains(found.row));
        let mut matches = Vec::from_iter(window.filter(is_eligible));
        if matches.len() < search.k {
            return Ok(None);
        }
        (matches.chunk_by_mut(|a, b| a.distance == b.distance))
            .for_each(|tied| tied.sort_unstable_by_key(|found| found.row));
        matches
            .truncate(matches[..search.k].partition_point(|found| found.distance <= search.radius));
        Ok(Some(matches))
    }

    fn meet(&mut self, column: u32) {
        let (word, bit) = (&mut self.met[column as usize / 64], 1 << (column % 64));
        if *word & bit == 0 {
            *word |= bit;
            self.log.push(column);
        }
    }

    /// Merges the columns of the log from `first` on into the list.
    fn score(
        &mut self,
        searching: &Searching<'a>,
        query: Values<'_>,
        first: usize,
        size: usize,
    ) -> Result<()> {
        let (index, list) = (searching.index, &mut self.list);
        let values = |column: u32| {
            searching
                .rows
                .row(index.layout.rows[column as usize] as usize)
        };
        self.fresh.clear();
        (self.fresh).extend(
            self.log[first..]
                .iter()
                .map(|&column| (column, values(column))),
        );
        let fetch = |(_, values): &(u32, Values<'_>)| {
            (values.bytes().chunks(64).take(AHEAD_BYTES / 64))
                .for_each(|line| prefetch(line.as_ptr()));
        };
        let mut ahead = self.fresh.iter();
        (ahead
            .by_ref()
            .take(AHEAD_BYTES.div_ceil(query.bytes().len())))
        .for_each(fetch);
        for &(column, values) in &self.fresh {
            ahead.next().map(fetch);
            let distance = index.metric.distance(query, values)?;
            let entry = Entry {
                distance: distance.unwrap_or(f64::INFINITY) + 0.0,
                column,
                was_parent: false,
            };
            if list.get(size - 1).is_none_or(|last| entry < *last) {
                self.arrivals.push(entry);
            }
        }
        (self.arrivals).sort_unstable_by(|a, b| {
            a.distance
                .total_cmp(&b.distance)
                .then(a.column.cmp(&b.column))
        });
        // From the back, so that each entry moves once.
        let mut end = list.len();
        list.extend(&self.arrivals);
        while let Some(arrival) = self.arrivals.pop() {
            let (start, shift) = (
                list[..end].partition_point(|entry| *entry < arrival),
                self.arrivals.len(),
            );
            list.copy_within(start..end, start + shift + 1);
            (list[start + shift], end) = (arrival, start);
        }
        list.truncate(size);
        searching.job.check()
    }
}
