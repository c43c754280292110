//! The matches of a run of queries, and their cutting into the rows of a result.

use std::iter::repeat_n;
use std::ops::Range;

use datafusion::arrow::array::{BooleanBufferBuilder, Float64Array, UInt32Array, UInt64Array};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion_cuda_kernels::index::Found;
use datafusion_cuda_kernels::neighbors::Match;

/// The base's row for each row of a search, unless they are the same.
pub(crate) type Order<'a> = Option<&'a [u32]>;

/// Each query's matches, nearest first, as the search gave them. A distance of NaN stands for NULL.
pub(crate) enum Lists {
    Nested(Vec<Vec<Match>>),
    Flat(Found),
}

impl Lists {
    /// The number of queries.
    pub fn len(&self) -> usize {
        match self {
            Self::Nested(lists) => lists.len(),
            Self::Flat(found) => found.len(),
        }
    }

    pub fn len_of(&self, query: usize) -> usize {
        match self {
            Self::Nested(lists) => lists[query].len(),
            Self::Flat(found) => found.span(query).len(),
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Nested(lists) => lists.iter().map(|list| size_of_val(&list[..])).sum(),
            Self::Flat(found) => size_of_val(&found.rows[..]) + size_of_val(&found.distances[..]),
        }
    }

    pub fn into_nested(self) -> Vec<Vec<Match>> {
        match self {
            Self::Nested(lists) => lists,
            Self::Flat(found) => (0..found.len())
                .map(|query| found.matches(query).collect())
                .collect(),
        }
    }
}

/// Rows of a result, in columns. A query without a match has NULL for the rest.
pub(crate) struct Pairs {
    pub queries: UInt32Array,
    pub rows: UInt32Array,
    pub ranks: UInt64Array,
    pub distances: Float64Array,
}

pub(crate) struct Answers<'a> {
    /// The query of each list.
    queries: &'a [u32],
    lists: &'a Lists,
    order: Order<'a>,
    /// The rows of the result before each list's, and then their total.
    starts: Vec<usize>,
}

impl<'a> Answers<'a> {
    /// `rows` says how many rows of the result each list gives: at most its matches, or 1 if it has none.
    pub fn new(
        queries: &'a [u32],
        lists: &'a Lists,
        order: Order<'a>,
        rows: impl Fn(usize) -> usize,
    ) -> Self {
        let mut starts = Vec::with_capacity(lists.len() + 1);
        starts.push(0);
        starts.extend((0..lists.len()).scan(0, |end, list| {
            *end += rows(list);
            Some(*end)
        }));
        Self {
            queries,
            lists,
            order,
            starts,
        }
    }

    /// The rows of the result.
    pub fn len(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    /// The result in runs of `len` rows; the last may be shorter.
    pub fn spans(&self, len: usize) -> Vec<Range<usize>> {
        let span = |start: usize| start..self.len().min(start.saturating_add(len));
        (0..self.len()).step_by(len).map(span).collect()
    }

    pub fn pairs(&self, span: Range<usize>) -> Pairs {
        let len = span.len();
        let (mut queries, mut rows) = (Vec::with_capacity(len), Vec::with_capacity(len));
        let (mut ranks, mut distances) = (Vec::with_capacity(len), Vec::with_capacity(len));
        let mut unmatched = Vec::new();
        let mut list = self.starts.partition_point(|&start| start <= span.start) - 1;
        while queries.len() < len {
            let start = self.starts[list];
            let own = span.start.saturating_sub(start)..self.starts[list + 1].min(span.end) - start;
            queries.extend(repeat_n(self.queries[list], own.len()));
            ranks.extend(own.start as u64 + 1..own.end as u64 + 1);
            match self.lists {
                _ if own.end > self.lists.len_of(list) => {
                    unmatched.push(rows.len());
                    rows.push(0);
                    distances.push(f64::NAN);
                }
                Lists::Nested(lists) => {
                    let matches = lists[list][own].iter();
                    rows.extend(matches.clone().map(|found| found.row as u32));
                    distances.extend(matches.map(|found| found.distance));
                }
                Lists::Flat(found) => {
                    rows.extend_from_slice(&found.rows[found.span(list)][own.clone()]);
                    distances.extend_from_slice(&found.distances[found.span(list)][own]);
                }
            }
            list += 1;
        }
        if let Some(order) = self.order.filter(|order| !order.is_empty()) {
            rows.iter_mut().for_each(|row| *row = order[*row as usize]);
        }
        let matched = (!unmatched.is_empty()).then(|| {
            let mut matched = BooleanBufferBuilder::new(len);
            matched.append_n(len, true);
            unmatched
                .iter()
                .for_each(|&row| matched.set_bit(row, false));
            NullBuffer::new(matched.finish())
        });
        let lacks_some = distances
            .iter()
            .fold(false, |any, distance: &f64| any | distance.is_nan());
        let measured = lacks_some
            .then(|| BooleanBuffer::collect_bool(len, |row| !distances[row].is_nan()).into());
        Pairs {
            queries: queries.into(),
            rows: UInt32Array::new(rows.into(), matched.clone()),
            ranks: UInt64Array::new(ranks.into(), matched),
            distances: Float64Array::new(distances.into(), measured),
        }
    }
}
