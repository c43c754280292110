//! The order in which a join's base, or a graph's rows, are searched: by partition, and then as ties fall.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::kernels::sort::LexicographicalComparator;
use datafusion::arrow::compute::{SortColumn, SortOptions};
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use datafusion_cuda_kernels::distance::Metric;
use rayon::prelude::*;

use crate::table::{Table, concat_keys};

/// What a [`Layout`] sorts by: the keys from column `first_key` on, and then the ties.
pub(crate) struct Arrangement<'a> {
    pub function: &'static str,
    pub metric: Metric,
    pub first_key: usize,
    pub ties: &'a [SortOptions],
}

/// The base's rows sorted by partition, and then as ties fall. Row `i` of a search is `order[i]`.
pub(crate) struct Layout {
    /// Absent if the rows are searched as they came.
    pub order: Option<Vec<u32>>,
    /// The parts of `order` that are searched apart. Partitions are never compared, so their vectors
    /// may differ in length; each length has a section.
    pub sections: Vec<Range<usize>>,
    /// By the number of their key, which within a section is also the order of their rows.
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Partition {
    pub section: usize,
    /// The first row and the end, counted from the start of the section.
    pub rows: (usize, usize),
}

/// Numbers the values of the keys, in the order in which they are first seen.
pub(crate) struct Keys {
    values: Option<Box<dyn GroupValues>>,
    count: usize,
    /// Once keys were forgotten, the first number of each that was kept.
    renumbered: Option<Vec<usize>>,
}

/// The keys that may gather beyond twice the base's before they are forgotten.
const SPARE_KEYS: usize = 1 << 14;
/// The number of a key that holds NULL, and so equals none.
const NULL_KEY: usize = usize::MAX;

impl Keys {
    pub fn new(count: usize) -> Self {
        Self {
            values: None,
            renumbered: None,
            count,
        }
    }

    /// The number of each row's key, which starts at column `first`.
    pub fn number(&mut self, table: &Table, first: usize) -> Result<Vec<usize>> {
        if self.count == 0 {
            return Ok(vec![0; table.len()]);
        }
        let (mut numbers, mut own) = (Vec::with_capacity(table.len()), Vec::new());
        for batch in &table.batches {
            let keys = batch.project(&Vec::from_iter(first..first + self.count))?;
            let values = match &mut self.values {
                Some(values) => values,
                empty => empty.insert(group_values(keys.columns())?),
            };
            values.intern(keys.columns(), &mut own)?;
            let union = |nulls: Option<NullBuffer>, key: &ArrayRef| {
                NullBuffer::union(nulls.as_ref(), key.logical_nulls().as_ref())
            };
            let nulls = keys.columns().iter().fold(None, union);
            let is_null = |row| nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
            let number = |(row, &own)| {
                if is_null(row) {
                    NULL_KEY
                } else {
                    self.first_number(own)
                }
            };
            numbers.extend(own.iter().enumerate().map(number));
        }
        Ok(numbers)
    }

    /// Forgets all but the first `kept` keys, if the others are many. Those get no number again.
    pub fn trim(&mut self, kept: usize) -> Result<()> {
        let is_due = |values: &&mut Box<dyn GroupValues>| values.len() > 2 * kept + SPARE_KEYS;
        let Some(values) = self.values.as_mut().filter(is_due) else {
            return Ok(());
        };
        let keys = values.emit(EmitTo::All)?;
        let keys = Vec::from_iter(keys.iter().map(|key| key.slice(0, kept)));
        let mut own = Vec::new();
        *values = group_values(&keys)?;
        values.intern(&keys, &mut own)?;
        let mut renumbered = vec![0; kept];
        for (old, new) in own.into_iter().enumerate() {
            renumbered[new] = self.first_number(old);
        }
        self.renumbered = Some(renumbered);
        Ok(())
    }

    fn first_number(&self, own: usize) -> usize {
        (self.renumbered.as_ref()).map_or(own, |first| *first.get(own).unwrap_or(&NULL_KEY))
    }

    fn len(&self) -> usize {
        (self.values.as_ref()).map_or(usize::from(self.count == 0), |values| values.len())
    }

    pub fn size(&self) -> usize {
        self.values.as_ref().map_or(0, |values| values.size())
    }
}

/// The queries' keys may be NULL even if the base's cannot.
fn group_values(keys: &[ArrayRef]) -> Result<Box<dyn GroupValues>> {
    let field = |key: &ArrayRef| Field::new("", key.data_type().clone(), true);
    let schema = Schema::new(Vec::from_iter(keys.iter().map(field)));
    new_group_values(Arc::new(schema), &GroupOrdering::None)
}

impl Layout {
    pub fn new(by: &Arrangement<'_>, base: &Table, keys: &mut Keys) -> Result<Self> {
        let Ok(len) = u32::try_from(base.len()) else {
            return exec_err!(
                "{} takes at most {} base rows, but there are {}",
                by.function,
                u32::MAX,
                base.len()
            );
        };
        let mut layout = Self {
            order: None,
            sections: std::iter::once(0..base.len()).collect(),
            partitions: vec![Partition {
                section: 0,
                rows: (0, base.len()),
            }],
        };
        if keys.count > 0 {
            let numbers = keys.number(base, by.first_key)?;
            layout.partition(by.metric, base, &numbers, keys.len());
        }
        if by.ties.is_empty() || len == 0 {
            return Ok(layout);
        }

        let column = |(index, &options)| -> Result<SortColumn> {
            let values = concat_keys(&base.column(by.first_key + keys.count + index))?;
            Ok(SortColumn {
                values,
                options: Some(options),
            })
        };
        let ties = by
            .ties
            .iter()
            .enumerate()
            .map(column)
            .collect::<Result<Vec<_>>>()?;
        let ties = LexicographicalComparator::try_new(&ties)?;
        let mut partitions: Vec<_> = layout.partitions.iter().collect();
        partitions.sort_unstable();
        let mut rest = &mut layout.order.get_or_insert_with(|| (0..len).collect())[..];
        let runs = partitions
            .into_iter()
            .filter_map(|partition| rest.split_off_mut(..partition.rows.1 - partition.rows.0));
        let sort = |run: &mut [u32]| run.par_sort_by(|&a, &b| ties.compare(a as usize, b as usize));
        runs.collect::<Vec<_>>().into_par_iter().for_each(sort);
        Ok(layout)
    }

    /// The base's rows that have the key of this number, if any do.
    pub fn partition_of(&self, number: usize) -> Option<&Partition> {
        self.partitions
            .get(number)
            .filter(|partition| partition.rows.0 < partition.rows.1)
    }

    /// A counting sort by key.
    fn partition(&mut self, metric: Metric, base: &Table, numbers: &[usize], count: usize) {
        let keyed = || {
            numbers
                .iter()
                .copied()
                .enumerate()
                .filter(|&(_, number)| number != NULL_KEY)
        };
        let (rows, mut sizes, mut dims) = (base.rows(), vec![0; count], vec![0; count]);
        let is_uniform = base.is_uniform();
        for (row, number) in keyed() {
            sizes[number] += 1;
            if !is_uniform && dims[number] == 0 && metric.is_valid(rows.row(row)) {
                dims[number] = rows.row(row).len();
            }
        }
        let mut by_dim = BTreeMap::<_, Vec<_>>::new();
        (0..count).for_each(|number| by_dim.entry(dims[number]).or_default().push(number));

        (self.sections, self.partitions) = (Vec::new(), vec![Partition::default(); count]);
        let (mut next, mut end) = (vec![0; count], 0);
        for (section, numbers) in by_dim.into_values().enumerate() {
            let start = end;
            for number in numbers {
                next[number] = end;
                end += sizes[number];
                self.partitions[number] = Partition {
                    section,
                    rows: (next[number] - start, end - start),
                };
            }
            self.sections.push(start..end);
        }
        let order = self.order.insert(vec![0; end]);
        for (row, number) in keyed() {
            order[next[number]] = row as u32;
            next[number] += 1;
        }
    }
}
