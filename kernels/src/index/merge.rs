//! One answer from several segments, with ties settled in the caller's order.

use std::cmp::Ordering;

use super::{Algorithm, Found, Report, Request, Segment};
use crate::device::Job;
use crate::neighbors::{Match, Rows, Search};
use crate::{Error, Result};

/// The most tied matches that are held at once, unless one query has more.
const MOST_TIED: usize = 1 << 24;

/// A segment, and which of its rows may be returned.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub segment: &'a Segment,
    /// A bit for each row, lowest bit first as in Arrow, set if the row is eligible.
    pub filter: Option<&'a [u8]>,
}

/// Which of two rows at one distance comes first.
pub type Ties<'a> = &'a (dyn Fn(usize, usize) -> Ordering + Sync);

/// Gives each valid query its min(k, eligible rows) nearest rows within the radius. Rows are numbered
/// through the parts, end to end. Ties go by `ties`, and then to the lower row.
///
/// The whole answer is held in memory, so the caller bounds the queries times k.
pub fn search(
    job: &Job,
    parts: &[Part<'_>],
    queries: &Rows<'_>,
    request: &Request,
    ties: Option<Ties<'_>>,
) -> Result<Found> {
    let rows = parts.iter().map(|part| part.segment.len()).sum();
    request.search.check(rows)?;
    if !(request.recall > 0.0 && request.recall <= 1.0) {
        return Err(Error::Invalid(format!(
            "recall must be above 0 and at most 1, but is {}",
            request.recall
        )));
    }
    let k = request.search.k;
    let Some(ties) = ties else {
        return merged(job, parts, queries, request);
    };
    // One more match shows whether the last place is tied.
    let found = merged(job, parts, queries, &request.with_k(k.saturating_add(1)))?;
    let settle = |matches: &mut Vec<Match>| {
        let order = |a: &Match, b: &Match| {
            let by_distance = (a.distance + 0.0).total_cmp(&(b.distance + 0.0));
            by_distance.then_with(|| ties(a.row, b.row).then(a.row.cmp(&b.row)))
        };
        if matches.len() > k + 1 {
            matches.select_nth_unstable_by(k, order);
            matches.truncate(k);
        }
        matches.sort_by(order);
        matches.truncate(k);
    };
    let is_tied = |&query: &usize| {
        let distances = &found.distances[found.span(query)];
        distances.len() > k && distances[k - 1] == distances[k]
    };
    let mut tied: Vec<_> = (0..found.len()).filter(is_tied).collect();
    let mut settled = vec![None; found.len()];
    let mut wider = k;
    while !tied.is_empty() {
        wider = wider.saturating_mul(8).max(64);
        let mut again = request.with_k(wider);
        if found.report.missed == 0.0 {
            (again.recall, again.algorithm) = (1.0, Algorithm::Exact);
        }
        for chunk in std::mem::take(&mut tied).chunks((MOST_TIED / wider.min(rows)).max(1)) {
            let order = queries.origins(chunk.iter().copied());
            let more = merged(job, parts, &queries.clone().ordered(&order), &again)?;
            for (index, &query) in chunk.iter().enumerate() {
                let mut matches: Vec<_> = more.matches(index).collect();
                if matches.len() == wider && matches[k - 1].distance == matches[wider - 1].distance
                {
                    tied.push(query);
                } else {
                    settle(&mut matches);
                    matches.shrink_to_fit();
                    settled[query] = Some(matches);
                }
            }
        }
    }
    let rewrite = |query: usize, matches: &mut Vec<Match>| match &settled[query] {
        Some(settled) => matches.extend(settled),
        None => {
            matches.extend(found.matches(query));
            settle(matches);
        }
    };
    Ok(Found::assemble(&found.valid_queries, found.report, rewrite))
}

impl Request {
    pub(crate) fn with_k(&self, k: usize) -> Self {
        Self {
            search: Search { k, ..self.search },
            ..*self
        }
    }
}

fn merged(job: &Job, parts: &[Part<'_>], queries: &Rows<'_>, request: &Request) -> Result<Found> {
    let search = |part: &Part<'_>| part.segment.search(job, queries, request, part.filter);
    if let [part] = parts {
        return search(part);
    }
    let (mut answers, mut report, mut first) = (Vec::new(), Report::default(), 0);
    for part in parts {
        let found = search(part)?;
        report.by_exact += found.report.by_exact;
        report.by_clusters += found.report.by_clusters;
        report.by_walk += found.report.by_walk;
        report.missed = report.missed.max(found.report.missed);
        answers.push((first, found));
        first += part.segment.len();
    }
    let valid = match answers.first() {
        Some((_, found)) => found.valid_queries.clone(),
        None => queries.validate(request.search.metric, None)?,
    };
    Ok(Found::assemble(&valid, report, |query, matches| {
        for (first, found) in &answers {
            matches.extend(found.matches(query).map(|found| Match {
                row: first + found.row,
                ..found
            }));
        }
        // The stable sort merges the runs, and keeps the lower row first. Adding zero makes -0 equal 0.
        matches.sort_by(|a, b| (a.distance + 0.0).total_cmp(&(b.distance + 0.0)));
        matches.truncate(request.search.k);
    }))
}
