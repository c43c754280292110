//! One side of a search: rows that lie in several batches, numbered in the caller's order.

use std::ops::Range;

use rayon::prelude::*;

use super::Mirror;
use crate::Result;
use crate::distance::Metric;
use crate::vectors::{Element, Values, Vectors};

/// Borrowed rows, read where they lie.
#[derive(Debug, Clone)]
pub struct Rows<'a> {
    parts: Vec<Vectors<'a>>,
    /// The index of each part's first row, and then the total.
    starts: Vec<usize>,
    order: Option<&'a [u32]>,
    /// The rows in view, as indices into `order`, or else into the parts.
    window: Range<usize>,
    /// The parts' rows on the device.
    pub(super) mirror: Option<&'a Mirror>,
}

impl<'a> Rows<'a> {
    /// The rows of `parts`, end to end.
    ///
    /// # Panics
    /// If the parts' element types differ.
    pub fn new(parts: impl IntoIterator<Item = Vectors<'a>>) -> Self {
        let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
        assert!(
            parts
                .iter()
                .all(|part| part.element() == parts[0].element())
        );
        let mut starts = vec![0];
        for part in &parts {
            starts.push(starts[starts.len() - 1] + part.len());
        }
        Self {
            window: 0..starts[parts.len()],
            parts,
            starts,
            order: None,
            mirror: None,
        }
    }

    /// Makes row `i` the parts' row `order[i]`. This groups rows, and settles ties, without a copy.
    pub fn ordered(self, order: &'a [u32]) -> Self {
        Self {
            order: Some(order),
            window: 0..order.len(),
            ..self
        }
    }

    /// Has the GPU take these rows from `mirror`, which was made from them.
    pub(crate) fn mirrored(&self, mirror: Option<&'a Mirror>) -> Self {
        Self {
            mirror,
            ..self.clone()
        }
    }

    /// All the parts' rows, in their own order.
    pub(super) fn table(&self) -> Self {
        Self::new(self.parts.clone())
    }

    /// Whether these are all the parts' rows, in their own order.
    pub(crate) fn is_table(&self) -> bool {
        self.order.is_none() && self.len() == self.starts[self.parts.len()]
    }

    pub fn len(&self) -> usize {
        self.window.len()
    }

    pub fn is_empty(&self) -> bool {
        self.window.is_empty()
    }

    pub fn row(&self, index: usize) -> Values<'a> {
        let (part, index) = self.locate(index);
        part.row(index)
    }

    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        Self {
            window: self.window.start + range.start..self.window.start + range.end,
            ..self.clone()
        }
    }

    pub(crate) fn element(&self) -> Element {
        self.parts.first().map_or(Element::F32, Vectors::element)
    }

    /// A row's index among the parts' rows, as [`Self::ordered`] takes it.
    pub(crate) fn origin(&self, index: usize) -> usize {
        let index = self.window.start + index;
        self.order.map_or(index, |order| order[index] as usize)
    }

    /// The order that picks these of the rows, for [`Self::ordered`].
    pub(crate) fn origins(&self, indices: impl Iterator<Item = usize>) -> Vec<u32> {
        indices.map(|index| self.origin(index) as u32).collect()
    }

    /// The length of the first valid vector, which the metric must take.
    pub(crate) fn valid_length(&self, metric: Metric) -> Result<Option<usize>> {
        let mut rows = (0..self.len()).map(|index| self.row(index));
        let dim = rows.find(|row| metric.is_valid(*row)).map(|row| row.len());
        dim.map(|dim| metric.check_lengths(dim, dim).map(|()| dim))
            .transpose()
    }

    /// Which rows are valid vectors. If there is a `dim`, those must have that length.
    pub(crate) fn validate(&self, metric: Metric, dim: Option<usize>) -> Result<Vec<bool>> {
        self.flags(|row| is_valid(metric, row, dim))
    }

    /// Which rows have the length `dim`, unless plainly all do. The others must be invalid, and only they are read.
    pub(crate) fn fit(&self, metric: Metric, dim: usize) -> Result<Option<Vec<bool>>> {
        let fits = |part: &Vectors<'_>| part.as_dense().is_some_and(|dense| dense.1 == dim);
        if self.parts.iter().all(fits) {
            return Ok(None);
        }
        self.flags(|row| Ok(row.len() == dim || is_valid(metric, row, Some(dim))?))
            .map(Some)
    }

    /// Fills `out` from byte `start` of the matrix whose rows these are. Rows of any length but
    /// `dim` read as zeros.
    pub(crate) fn copy_bytes(&self, dim: usize, mut start: usize, mut out: &mut [u8]) {
        let row_bytes = dim * self.element().size();
        while !out.is_empty() {
            let (row, skip) = (start / row_bytes, start % row_bytes);
            let run = self.run(row, (skip + out.len()).div_ceil(row_bytes), dim);
            let len = out.len().min(run.map_or(row_bytes, <[u8]>::len) - skip);
            let (to, rest) = out.split_at_mut(len);
            match run {
                Some(run) => to.copy_from_slice(&run[skip..][..len]),
                None => to.fill(0),
            }
            (start, out) = (start + len, rest);
        }
    }

    /// The bytes of up to `most` rows from `row` on that lie end to end, if it has the length `dim`.
    fn run(&self, row: usize, most: usize, dim: usize) -> Option<&'a [u8]> {
        let (part, index) = self.locate(row);
        let mut rows = most.min(part.len() - index);
        if let Some(order) = self.order {
            let order = order[self.window.start + row..].iter().take(rows);
            rows = (order.clone().zip(order.skip(1)))
                .take_while(|&(&a, &b)| b.wrapping_sub(a) == 1)
                .count()
                + 1;
        }
        let values = match part.as_dense() {
            Some((values, len)) => values.slice(index * len..(index + rows) * len),
            None => part.row(index),
        };
        (part.row(index).len() == dim).then(|| values.bytes())
    }

    fn flags(&self, flag: impl Fn(Values<'_>) -> Result<bool> + Sync) -> Result<Vec<bool>> {
        let rows = (0..self.len()).into_par_iter().with_min_len(1024);
        rows.map(|index| flag(self.row(index))).collect()
    }

    fn locate(&self, index: usize) -> (&Vectors<'a>, usize) {
        let index = self.origin(index);
        let part = self.starts.partition_point(|&start| start <= index) - 1;
        (&self.parts[part], index - self.starts[part])
    }
}

fn is_valid(metric: Metric, row: Values<'_>, dim: Option<usize>) -> Result<bool> {
    let valid = metric.is_valid(row);
    if let Some(dim) = dim.filter(|_| valid) {
        metric.check_lengths(row.len(), dim)?;
    }
    Ok(valid)
}
