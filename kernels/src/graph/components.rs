//! The connected components of the rows that lie within a radius of each other.
//!
//! Pairs are joined as they are found and then forgotten. A crowd of n near rows has n² pairs, so most
//! are never found at all:
//! 1. Copies are joined by their hashes, and one of each goes on.
//! 2. Each row is joined to its few nearest. Only a pair of two *crowded* rows, whose lists were full,
//!    can still be missing.
//! 3. For a large component of crowded rows, one match is enough for any other row.
//! 4. The crowded rows that are left get whole lists.

use std::cmp::Reverse;
use std::ops::Range;

use rayon::prelude::*;
use twox_hash::XxHash3_128;

use super::scan::Subset;
use super::{Graph, Lists, Report};
use crate::Result;
use crate::device::Job;
use crate::distance::Metric;
use crate::neighbors::{Rows, Search};

const FEW: usize = 16;
/// A component of this many crowded rows is worth a search of its own.
const LARGE: usize = 512;

/// For each row, the lowest row of its component. An invalid row is alone. Two rows of one part are
/// joined if either is within the search's radius of the other; its k is ignored.
pub fn components(
    job: &Job,
    search: &Search,
    rows: &Rows<'_>,
    parts: &[Range<usize>],
    report: &mut Report,
) -> Result<Vec<u32>> {
    search.check(rows.len())?;
    let with_k = |k| Search { k, ..*search };
    let mut sets = Sets((0..rows.len() as u32).collect());
    let copies = copies(search, rows, parts)?;
    (copies.iter()).for_each(|&(first, copy)| sets.join(first as usize, copy as usize));
    report.by_hash += copies.len();
    let distinct = (0..rows.len() as u32)
        .filter(|&row| sets.0[row as usize] == row)
        .collect();

    // Without symmetry, a list that is not full says nothing about the pairs that point to its row.
    let few = if search.metric == Metric::Kl {
        usize::MAX
    } else {
        FEW
    };
    let mut crowded = link(job, &with_k(few), rows, distinct, parts, &mut sets, report)?;
    crowded.sort_unstable();

    let mut left = Vec::new();
    for part in parts_of(&crowded, parts) {
        let mut by_set: Vec<_> = crowded[part]
            .iter()
            .map(|&row| (sets.find(row as usize), row))
            .collect();
        by_set.sort_unstable();
        let mut runs: Vec<_> = by_set.chunk_by(|a, b| a.0 == b.0).collect();
        runs.sort_by_key(|run| Reverse(run.len()));
        let numbers = |runs: &[&[(usize, u32)]]| {
            runs.iter()
                .copied()
                .flatten()
                .map(|pair| pair.1)
                .collect::<Vec<_>>()
        };
        let mut runs = &runs[..];
        while let [largest, others @ ..] = runs
            && largest.len() >= LARGE
            && !others.is_empty()
        {
            let (base, others_rows) = (
                Subset::new(rows, numbers(&[largest])),
                Subset::new(rows, numbers(others)),
            );
            others_rows.scan(job, &with_k(1), &base, &mut |lists| {
                sets.join_all(&lists, |row| row);
                Ok(())
            })?;
            runs = others;
        }
        if runs.len() > 1 {
            left.extend(numbers(runs));
        }
    }
    left.sort_unstable();
    link(
        job,
        &with_k(usize::MAX),
        rows,
        left,
        parts,
        &mut sets,
        &mut Report::default(),
    )?;
    Ok((0..rows.len()).map(|row| sets.find(row) as u32).collect())
}

/// Joins the rows `numbers`, which are in order, to their neighbours among them, and returns those
/// whose lists were full.
fn link(
    job: &Job,
    search: &Search,
    rows: &Rows<'_>,
    numbers: Vec<u32>,
    parts: &[Range<usize>],
    sets: &mut Sets,
    report: &mut Report,
) -> Result<Vec<u32>> {
    let (parts, subset) = (parts_of(&numbers, parts), Subset::new(rows, numbers));
    let mut full = Vec::new();
    Graph::exact(*search).build(job, &subset.rows(), &parts, report, &mut |lists| {
        sets.join_all(&lists, |index| subset.numbers[index] as usize);
        let filled = lists.iter().filter(|list| list.others.len() == search.k);
        full.extend(filled.map(|list| subset.numbers[list.source]));
        Ok(())
    })?;
    Ok(full)
}

/// The parts that hold any of the sorted `numbers`, as ranges of their indices.
fn parts_of(numbers: &[u32], parts: &[Range<usize>]) -> Vec<Range<usize>> {
    let index = |row: usize| numbers.partition_point(|&number| (number as usize) < row);
    let own = parts.iter().map(|part| index(part.start)..index(part.end));
    own.filter(|part| !part.is_empty()).collect()
}

/// Each row that equals an earlier one of its part, and lies within the radius of it, after that one.
fn copies(search: &Search, rows: &Rows<'_>, parts: &[Range<usize>]) -> Result<Vec<(u32, u32)>> {
    let key = |row: usize| {
        let part = parts.partition_point(|part| part.end <= row) as u32;
        (
            XxHash3_128::oneshot(rows.row(row).bytes()) as u64,
            part,
            row as u32,
        )
    };
    let mut keys: Vec<_> = (0..rows.len()).into_par_iter().map(key).collect();
    keys.par_sort_unstable();
    let mut copies = Vec::new();
    for run in keys
        .chunk_by(|a, b| (a.0, a.1) == (b.0, b.1))
        .filter(|run| run.len() > 1)
    {
        let first = rows.row(run[0].2 as usize);
        if (search.metric.distance(first, first)?).is_some_and(|distance| distance <= search.radius)
        {
            let equal = run[1..]
                .iter()
                .filter(|key| rows.row(key.2 as usize).bytes() == first.bytes());
            copies.extend(equal.map(|key| (run[0].2, key.2)));
        }
    }
    Ok(copies)
}

/// Disjoint sets, each a tree of parents whose root is its lowest row.
struct Sets(Vec<u32>);

impl Sets {
    fn find(&mut self, mut row: usize) -> usize {
        while self.0[row] as usize != row {
            self.0[row] = self.0[self.0[row] as usize];
            row = self.0[row] as usize;
        }
        row
    }

    fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.find(a), self.find(b));
        self.0[a.max(b)] = a.min(b) as u32;
    }

    fn join_all(&mut self, lists: &Lists, number: impl Fn(usize) -> usize) {
        for list in lists.iter() {
            (list.others.iter())
                .for_each(|found| self.join(number(list.source), number(found.row)));
        }
    }
}
