//! The exact search of a segment's rows as a plain table.

use super::Found;
use super::filter::RowSet;
use super::plan::by_exact;
use crate::Result;
use crate::device::Job;
use crate::neighbors::{Match, Mirror, Rows, Search, Searcher};

/// The exact search of rows that have no index for the metric, or of those among them in `filter`.
pub(super) fn search_plainly(
    job: &Job,
    rows: &Rows<'_>,
    mirror: Option<&Mirror>,
    queries: &Rows<'_>,
    search: Search,
    filter: Option<&RowSet>,
) -> Result<Found> {
    let eligible = filter.map(RowSet::to_vec);
    let order = eligible
        .as_ref()
        .map(|eligible| rows.origins(eligible.iter().map(|&row| row as usize)));
    let rows = rows.mirrored(mirror);
    let rows = match &order {
        Some(order) => rows.ordered(order),
        None => rows,
    };
    let mut lists = Searcher::new(job, rows, search)?.search_all(queries)?;
    if let Some(eligible) = eligible {
        let renumber = |found: &mut Match| found.row = eligible[found.row] as usize;
        lists.iter_mut().flatten().for_each(renumber);
    }
    Ok(by_exact(Found::from_lists(
        &lists,
        &queries.validate(search.metric, None)?,
    )))
}
