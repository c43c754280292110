//! Lists from the exact search, for any choice of sources and of rows to search.

use rayon::prelude::*;

use super::Sink;
use super::lists::{Lists, Matches};
use crate::Result;
use crate::device::Job;
use crate::neighbors::{Group, Match, Rows, Search, Searcher};

/// Some of a graph's rows, read where they lie.
pub(super) struct Subset<'a> {
    pub all: &'a Rows<'a>,
    /// Each row's number in the graph.
    pub numbers: Vec<u32>,
    order: Vec<u32>,
}

/// Rows to search with or in, and their numbers in the graph unless they are all of its rows.
pub(super) struct View<'a> {
    rows: Rows<'a>,
    numbers: Option<&'a [u32]>,
}

impl<'a> Subset<'a> {
    pub fn new(all: &'a Rows<'a>, numbers: Vec<u32>) -> Self {
        let order = numbers.iter().map(|&row| all.origin(row as usize) as u32);
        Self {
            all,
            order: order.collect(),
            numbers,
        }
    }

    /// The rows at these indices of this subset.
    pub fn pick(&self, indices: impl Iterator<Item = usize>) -> Self {
        Self::new(self.all, indices.map(|index| self.numbers[index]).collect())
    }

    pub fn len(&self) -> usize {
        self.numbers.len()
    }

    pub fn rows(&self) -> Rows<'_> {
        self.all.clone().ordered(&self.order)
    }

    pub fn view(&self) -> View<'_> {
        View {
            rows: self.rows(),
            numbers: Some(&self.numbers),
        }
    }

    /// Searches all of `base` for each of these rows.
    pub fn scan(&self, job: &Job, search: &Search, base: &Self, sink: Sink<'_>) -> Result<()> {
        if self.numbers.is_empty() {
            return Ok(());
        }
        let everything = Group {
            queries: 0..self.len(),
            rows: 0..base.len(),
        };
        scan(job, search, &self.view(), &base.view(), &[everything], sink)
    }
}

impl<'a> View<'a> {
    pub fn all(rows: &Rows<'a>) -> Self {
        Self {
            rows: rows.clone(),
            numbers: None,
        }
    }

    fn number(&self, index: usize) -> usize {
        (self.numbers).map_or(index, |numbers| numbers[index] as usize)
    }
}

/// Gives `sink` the k nearest other rows of each valid source that is in a group.
pub(super) fn scan(
    job: &Job,
    search: &Search,
    sources: &View<'_>,
    base: &View<'_>,
    groups: &[Group],
    sink: Sink<'_>,
) -> Result<()> {
    let with_self = Search {
        k: search.k.saturating_add(1),
        ..*search
    };
    let mut searcher = Searcher::new(job, base.rows.clone(), with_self)?;
    let (mut groups, mut next) = (groups, 0);
    while let Some(first) = groups.first() {
        let found = searcher.search(&sources.rows, groups, next.max(first.queries.start))?;
        next = found.queries.end;
        let (mut numbers, mut lists) = (Vec::new(), Vec::<Vec<Match>>::new());
        for ((query, list), is_valid) in found.queries.zip(found.matches).zip(found.valid_queries) {
            skip_before(&mut groups, query);
            if is_valid
                && groups
                    .first()
                    .is_some_and(|group| group.queries.contains(&query))
            {
                numbers.push(sources.number(query) as u32);
                lists.push(list);
            }
        }
        skip_before(&mut groups, next);
        // Among copies, or under `dot`, a row need not be one of its own k + 1 nearest.
        let each = lists.par_iter_mut().zip(&numbers).with_min_len(1024);
        each.for_each(|(list, &source)| {
            list.retain_mut(|found| {
                found.row = base.number(found.row);
                found.row != source as usize
            });
            list.truncate(search.k);
        });
        sink(Lists::new(numbers, Matches::Ragged(lists)))?;
    }
    Ok(())
}

/// Drops the groups that end before `query`.
fn skip_before(groups: &mut &[Group], query: usize) {
    while let [first, rest @ ..] = groups
        && first.queries.end <= query
    {
        *groups = rest;
    }
}
