//! Descent on more rows than the device has room for, in parts that overlap.
//!
//! Each row has a *home*, the part of its nearest centre, where its list is found. It is also a member of
//! the parts of its next few centres. So it can find a true neighbour just if that is a member of its
//! home, and a sample tells how many parts each row must join.

use super::seeds::{nearest, sample};
use super::truth::Truth;
use super::{Descent, Report, Sink};
use crate::Result;
use crate::graph::scan::Subset;

/// Past this overlap, more and smaller parts would only repeat each other's work.
const MOST_DEPTH: usize = 16;
/// Smaller parts would each take longer to start than the exact scan takes to list their rows.
const LEAST_PART_ROWS: usize = 2048;

/// As [`Descent::search`], with at most `most` rows on the device. A part that is still too large, as
/// on data without structure, is scanned exactly.
pub(super) fn search(
    descent: &Descent<'_>,
    rows: &Subset<'_>,
    most: usize,
    report: &mut Report,
    sink: Sink<'_>,
) -> Result<bool> {
    let Descent { job, search, .. } = *descent;
    let mut scan_exactly = || {
        report.by_scan += rows.len();
        rows.scan(job, search, rows, sink).map(|()| true)
    };
    if most < LEAST_PART_ROWS {
        return Ok(descent.allowance.is_infinite() && scan_exactly()?);
    }
    let truth = Truth::find(job, &descent.listed(), rows, rows)?;
    // The overlap and the descent may each lose half of what may be lost.
    let wanted = (1.0 + descent.recall) / 2.0;
    let fewest = 2 * rows.len().div_ceil(most);
    let mut count = fewest;
    let (centres, depth, reached) = loop {
        count *= 2;
        let centres = sample(rows, count, 0);
        let (depth, reached) = overlap(descent, rows, &centres, &truth, wanted)?;
        if count >= depth * fewest || depth > MOST_DEPTH || count >= rows.len() {
            break (centres, depth, reached);
        }
    };
    if depth as f64 * descent.usual_cost(most) > descent.allowance {
        return Ok(false);
    }
    if depth > MOST_DEPTH {
        return scan_exactly();
    }

    let mut parts = vec![(Vec::new(), Vec::new()); centres.len()];
    let nearest = nearest(job, search.metric, &centres, rows, depth)?;
    for (&row, nearest) in rows.numbers.iter().zip(nearest.chunks(depth)) {
        parts[nearest[0] as usize].0.push(row);
        (nearest.iter()).for_each(|&centre| parts[centre as usize].1.push(row));
    }
    drop(nearest);
    let part = Descent {
        recall: descent.recall / reached,
        allowance: descent.allowance / depth as f64,
        ..*descent
    };
    for (homes, members) in parts.into_iter().filter(|part| !part.0.is_empty()) {
        let (homes, members) = (Subset::new(rows.all, homes), Subset::new(rows.all, members));
        let is_listed = members.len() <= most
            && part.suits(members.len())
            && part.search_among(&homes, &members, report, sink)?;
        // Too few members would leave the lists short.
        let is_enough = members.len() > descent.listed().k;
        if !is_listed {
            report.by_scan += homes.len();
            homes.scan(job, search, if is_enough { &members } else { rows }, sink)?;
        }
        report.missed += homes.len() as f64 * (1.0 - reached) * f64::from(is_enough);
    }
    Ok(true)
}

/// The parts that each row must join for homes to hold the share `wanted` of their rows' true
/// neighbours, and the share that they then hold.
fn overlap(
    descent: &Descent<'_>,
    rows: &Subset<'_>,
    centres: &Subset<'_>,
    truth: &Truth,
    wanted: f64,
) -> Result<(usize, f64)> {
    let (job, metric) = (descent.job, descent.search.metric);
    let (k, most) = (descent.listed().k, centres.len().min(MOST_DEPTH));
    let sources = truth.lists.iter().map(|(source, _)| *source).collect();
    let homes = nearest(job, metric, centres, &Subset::new(rows.all, sources), 1)?;
    let others = truth.lists.iter().flat_map(|(_, list)| list);
    let others = Subset::new(rows.all, others.map(|found| found.row as u32).collect());
    let joined = nearest(job, metric, centres, &others, most)?;
    let depth_of = |(pair, joined): (usize, &[u32])| {
        let place = joined.iter().position(|&centre| centre == homes[pair / k]);
        1 + place.unwrap_or(most)
    };
    let mut depths: Vec<_> = joined.chunks(most).enumerate().map(depth_of).collect();
    depths.sort_unstable();
    let depth = depths[((wanted * depths.len() as f64) as usize).min(depths.len() - 1)];
    let held = depths.partition_point(|&needed| needed <= depth);
    Ok((depth, held as f64 / depths.len() as f64))
}
