//! The connected components of the rows that lie within a radius of each other.
//!
//! Pairs are joined as they are found and then forgotten. A crowd of n near rows has n² pairs, so most
//! are never found at all:
//! 1. Copies are joined by their hashes, and one of each goes on.
//! 2. Each row is joined to its few nearest. Only a pair of two *crowded* rows, whose lists were full,
//!    can still be missing.
//! 3. One row of each crowd stands for it, and those are joined to their few nearest, while that merges many.
//! 4. For a large crowd, one match is enough for any other row, and crowds that are too far off are skipped.
//! 5. The crowded rows that are left get whole lists.

use std::cmp::Reverse;
use std::ops::Range;

use rayon::prelude::*;
use twox_hash::XxHash3_128;

use super::scan::Subset;
use super::{Graph, Lists, Report};
use crate::Result;
use crate::device::Job;
use crate::neighbors::{Rows, Search};

const FEW: usize = 16;
/// A component of this many crowded rows is worth a search of its own.
const LARGE: usize = 512;
/// More than the error of a length, even of the root of a distance that cancels.
const ROUNDING: f64 = 1e-6;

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
    let few = if search.metric.is_symmetric() {
        FEW
    } else {
        usize::MAX
    };
    let mut crowded = link(job, &with_k(few), rows, distinct, parts, &mut sets, report)?;
    crowded.sort_unstable();

    let mut crowds = usize::MAX;
    loop {
        let mut firsts = Vec::from_iter(sets.split(&crowded).iter().map(|crowd| crowd[0]));
        if firsts.len() < 2 || firsts.len() > crowds / 2 {
            break;
        }
        firsts.sort_unstable();
        crowds = firsts.len();
        link(
            job,
            &with_k(FEW),
            rows,
            firsts,
            parts,
            &mut sets,
            &mut Report::default(),
        )?;
    }

    let mut left = Vec::new();
    for part in parts_of(&crowded, parts) {
        let crowds = sets.split(&crowded[part]);
        left.extend(link_large(job, &with_k(1), rows, crowds, &mut sets)?);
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

/// Joins each large crowd to those that touch it. Returns the rows of the small ones, if there are several.
fn link_large(
    job: &Job,
    search: &Search,
    rows: &Rows<'_>,
    mut crowds: Vec<Vec<u32>>,
    sets: &mut Sets,
) -> Result<Vec<u32>> {
    crowds.sort_by_key(|crowd| Reverse(crowd.len()));
    let large = crowds.partition_point(|crowd| crowd.len() >= LARGE);
    let large = large.min(crowds.len() - 1);
    // Without the triangle inequality, or a number, nothing is known to be out of reach.
    let to_length = search.metric.as_length().unwrap_or(|_| f64::NAN);
    let length = |a: u32, b: u32| {
        let distance = (search.metric).distance(rows.row(a as usize), rows.row(b as usize));
        let distance = distance
            .ok()
            .flatten()
            .filter(|distance| distance.is_finite());
        distance.map_or(f64::NAN, to_length)
    };
    let spread = |crowd: &Vec<u32>| {
        let lengths = crowd.iter().map(|&row| length(crowd[0], row));
        lengths.max_by(f64::total_cmp).unwrap_or(f64::NAN)
    };
    let measured = if large > 0 { &crowds[..] } else { &[] };
    let spreads: Vec<_> = measured.par_iter().map(spread).collect();
    for (index, crowd) in crowds[..large].iter().enumerate() {
        let is_far = |other: usize| {
            let reach = spreads[index] + to_length(search.radius) + spreads[other];
            length(crowd[0], crowds[other][0]) > (1.0 + ROUNDING) * reach + ROUNDING
        };
        let near = (index + 1..crowds.len())
            .into_par_iter()
            .with_min_len(LARGE);
        let near: Vec<_> = near.filter(|&other| !is_far(other)).collect();
        let own = sets.find(crowd[0] as usize);
        let apart = (near.into_iter().map(|other| &crowds[other]))
            .filter(|other| sets.find(other[0] as usize) != own);
        let others = Subset::new(rows, apart.flatten().copied().collect());
        others.scan(
            job,
            search,
            &Subset::new(rows, crowd.clone()),
            &mut |lists| {
                sets.join_all(&lists, |row| row);
                Ok(())
            },
        )?;
        job.check()?;
    }
    Ok(match &crowds[large..] {
        [_] => Vec::new(),
        small => small.concat(),
    })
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

    /// The rows of each set that has any of these, in order.
    fn split(&mut self, rows: &[u32]) -> Vec<Vec<u32>> {
        let mut by_set = Vec::from_iter(rows.iter().map(|&row| (self.find(row as usize), row)));
        by_set.sort_unstable();
        let runs = by_set.chunk_by(|a, b| a.0 == b.0);
        runs.map(|run| run.iter().map(|pair| pair.1).collect())
            .collect()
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
