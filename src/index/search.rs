//! Finds the nearest of a snapshot's selected rows.

use std::cell::OnceCell;
use std::cmp::Ordering;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::arrow::array::{BooleanBufferBuilder, UInt32Array};
use datafusion::arrow::compute::kernels::sort::LexicographicalComparator;
use datafusion::arrow::compute::{SortColumn, SortOptions};
use datafusion::error::{DataFusionError, Result};
use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::index::{Part, Request};
use parking_lot::Mutex;

use super::formula::Formula;
use super::selection::Selection;
use super::snapshot::Contents;
use crate::neighbors::exec::finder::{Finder, Question, Round, Segments};

/// Comparing two rows by reading their keys costs about as much as reading the keys of this many.
const COMPARISON_ROWS: usize = 500;

pub(crate) struct IndexFinder<'a> {
    segments: Segments<'a>,
    ties: Ties<'a>,
    /// In the order of ties: all the selected rows, and those that are invalid.
    unmeasured: [OnceCell<Vec<usize>>; 2],
}

/// The order of rows that are equally near. Few are, so their keys are read when they are compared, until
/// that has cost as much as reading all.
struct Ties<'a> {
    contents: &'a Contents,
    selection: &'a Selection,
    keys: Vec<(&'a Formula, SortOptions)>,
    comparisons: AtomicUsize,
    all: OnceLock<Option<LexicographicalComparator>>,
    failure: Mutex<Option<DataFusionError>>,
}

impl<'a> IndexFinder<'a> {
    pub fn new(
        function: &'static str,
        job: &'a Job,
        contents: &'a Contents,
        selection: &'a Selection,
        request: Request,
        ties: Vec<(&'a Formula, SortOptions)>,
    ) -> Self {
        let members = contents.members.iter().zip(&selection.bitmaps);
        let parts = members.map(|(member, bitmap)| Part {
            segment: &member.part.segment,
            filter: bitmap.as_ref().map(|bitmap| bitmap.values()),
        });
        Self {
            segments: Segments {
                function,
                job,
                parts: parts.collect(),
                request,
                rows: selection.rows,
            },
            ties: Ties {
                contents,
                selection,
                keys: ties,
                comparisons: AtomicUsize::new(0),
                all: OnceLock::new(),
                failure: Mutex::default(),
            },
            unmeasured: Default::default(),
        }
    }

    /// The selected rows whose vectors are invalid, in order.
    pub fn invalid_rows(&self) -> impl Iterator<Item = usize> {
        let Ties {
            contents,
            selection,
            ..
        } = self.ties;
        let mut end = 0;
        contents
            .members
            .iter()
            .zip(&selection.bitmaps)
            .flat_map(move |(member, bitmap)| {
                let first = end;
                end += member.part.len();
                let rows = member.part.invalid_rows().iter();
                rows.filter(move |&&row| bitmap.as_ref().is_none_or(|bitmap| bitmap.value(row)))
                    .map(move |row| first + row)
            })
    }
}

impl Finder for IndexFinder<'_> {
    fn find(&mut self, question: &Question<'_>) -> Result<Round> {
        let ties = &self.ties;
        let compare = |a, b| ties.compare(a, b);
        let round = self
            .segments
            .find(question, (!ties.keys.is_empty()).then_some(&compare))?;
        ties.check().map(|()| round)
    }

    fn without_distance(
        &self,
        _: &Range<usize>,
        is_valid: bool,
        most: usize,
    ) -> Result<Vec<usize>> {
        let list = || {
            let mut rows: Vec<_> = match is_valid {
                true => self.invalid_rows().collect(),
                false => self
                    .ties
                    .selected()
                    .iter()
                    .flatten()
                    .map(|row| row as usize)
                    .collect(),
            };
            if !self.ties.keys.is_empty() {
                rows.sort_by(|&a, &b| self.ties.compare(a, b));
            }
            rows
        };
        let rows = self.unmeasured[usize::from(is_valid)].get_or_init(list);
        self.ties
            .check()
            .map(|()| rows[..most.min(rows.len())].to_vec())
    }
}

impl Ties<'_> {
    /// A failure is kept for [`Self::check`].
    fn compare(&self, a: usize, b: usize) -> Ordering {
        let comparator = |rows: &UInt32Array| {
            let key = |&(formula, options): &(&Formula, SortOptions)| {
                Ok(SortColumn {
                    values: formula.take(&self.contents.table, rows)?,
                    options: Some(options),
                })
            };
            let keys = self.keys.iter().map(key).collect::<Result<Vec<_>>>();
            let made = keys.and_then(|keys| Ok(LexicographicalComparator::try_new(&keys)?));
            made.map_err(|error| *self.failure.lock() = Some(error))
                .ok()
        };
        let is_rare =
            || self.comparisons.fetch_add(1, Relaxed) * COMPARISON_ROWS < self.contents.table.len();
        let order = match self.all.get().is_none() && is_rare() {
            true => comparator(&vec![a as u32, b as u32].into()).map(|pair| pair.compare(0, 1)),
            false => self
                .all
                .get_or_init(|| comparator(&self.selected()))
                .as_ref()
                .map(|all| all.compare(a, b)),
        };
        order.unwrap_or(Ordering::Equal)
    }

    fn check(&self) -> Result<()> {
        self.failure.lock().take().map_or(Ok(()), Err)
    }

    /// Every row's number, or NULL if it is not selected.
    fn selected(&self) -> UInt32Array {
        let mut bits = BooleanBufferBuilder::new(self.contents.table.len());
        for (member, bitmap) in self.contents.members.iter().zip(&self.selection.bitmaps) {
            match bitmap {
                Some(bitmap) => bits.append_buffer(bitmap),
                None => bits.append_n(member.part.len(), true),
            }
        }
        UInt32Array::new((0..bits.len() as u32).collect(), Some(bits.finish().into()))
    }
}
