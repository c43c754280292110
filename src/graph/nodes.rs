//! The rows of a graph: their ids, which are checked, and their order by partition and id.

use std::cmp::Ordering;
use std::ops::Range;

use datafusion::arrow::array::{Array, ArrayRef, make_comparator};
use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion_cuda_kernels::neighbors::Rows;
use rayon::prelude::*;

use super::exec::Spec;
use crate::layout::{Arrangement, Keys, Layout};
use crate::planner::TableFunction;
use crate::table::{Table, concat_keys};

pub(super) struct Nodes {
    table: Table,
    layout: Layout,
    /// In the order of the input.
    pub ids: ArrayRef,
}

/// The partitions whose vectors have one length.
pub(super) struct Section<'a> {
    pub rows: Rows<'a>,
    pub parts: Vec<Range<usize>>,
    /// The input's row for each of `rows`, unless they are the same.
    order: Option<&'a [u32]>,
}

impl Section<'_> {
    pub fn input_row(&self, row: usize) -> u32 {
        self.order.map_or(row as u32, |order| order[row])
    }
}

impl Nodes {
    /// The table must have a row.
    pub fn new(spec: &Spec, table: Table) -> Result<Self> {
        let function = spec.function.name();
        let ids = concat_keys(&table.column(spec.keys))?;
        let ties = match check_ids(function, &ids)? {
            Order::Ascending => &[][..],
            Order::Other => &[SortOptions::default()],
        };
        let arrangement = Arrangement {
            function,
            metric: spec.graph.search.metric,
            first_key: 0,
            ties,
        };
        let layout = Layout::new(&arrangement, &table, &mut Keys::new(spec.keys))?;
        Ok(Self { table, layout, ids })
    }

    /// The bytes held beside the table.
    pub fn size(&self) -> usize {
        self.ids.get_array_memory_size() + self.layout.order.as_deref().map_or(0, size_of_val)
    }

    /// Rows with a NULL key are in none.
    pub fn sections(&self) -> Vec<Section<'_>> {
        let section = |range: &Range<usize>| {
            let order = self
                .layout
                .order
                .as_ref()
                .map(|order| &order[range.clone()]);
            Section {
                rows: order.map_or_else(
                    || self.table.rows(),
                    |order| self.table.rows().ordered(order),
                ),
                parts: Vec::new(),
                order,
            }
        };
        let mut sections: Vec<_> = self.layout.sections.iter().map(section).collect();
        for partition in self
            .layout
            .partitions
            .iter()
            .filter(|partition| partition.rows.0 < partition.rows.1)
        {
            sections[partition.section]
                .parts
                .push(partition.rows.0..partition.rows.1);
        }
        sections
    }
}

enum Order {
    Ascending,
    Other,
}

fn check_ids(function: &str, ids: &dyn Array) -> Result<Order> {
    let nulls = ids.logical_null_count();
    if nulls > 0 {
        return exec_err!(
            "{function} needs an id in every row, but it is NULL in {nulls} of {}",
            ids.len()
        );
    }
    let compare = make_comparator(ids, ids, SortOptions::default())?;
    if (1..ids.len())
        .into_par_iter()
        .all(|row| compare(row - 1, row) == Ordering::Less)
    {
        return Ok(Order::Ascending);
    }
    let mut rows = Vec::from_iter(0..ids.len());
    rows.par_sort_unstable_by(|&a, &b| compare(a, b));
    match rows
        .par_windows(2)
        .find_first(|pair| compare(pair[0], pair[1]) == Ordering::Equal)
    {
        Some(pair) => exec_err!(
            "{function} needs a different id in every row, but {} is repeated. row_number() OVER () makes ids that differ",
            array_value_to_string(ids, pair[0])?
        ),
        None => Ok(Order::Other),
    }
}
