//! A segment's derived structure as plain arrays. Rows that were not clustered have none.
//!
//! | Array | Type | Holds |
//! |---|---|---|
//! | `header` | u64 | the format's version, and the rows that were sampled for `recall` |
//! | `frame` | f64 | the frame's scale, and then its centre |
//! | `centres` | f16 | each cluster's centre in that frame |
//! | `biases` | f32 | what each centre adds to its product with a query |
//! | `homes` | u32 | each row's cluster, or 2³² − 1 if the row is invalid |
//! | `recall` | f32 | for each of the first few k of [`LADDER`], the recall at every depth |
//! | `links` | u32 | if there is a graph, the 32 rows that each row links to |
//! | `walk` | f32 | 1 if walks must not score halves, or 0; then for each size of list, the recall at every k of [`LADDER`] |

use std::collections::BTreeMap;

use bytemuck::Pod;
use half::f16;

use super::Index;
use super::calibration::{Calibration, LADDER};
use super::clusters::{Clusters, image_metric};
use super::layout::{NONE, sizes};
use super::prepared::survey;
use super::walk::{DEGREE, Graph, Links, Sizes};
use crate::distance::Metric;
use crate::neighbors::Rows;
use crate::neighbors::bound::Frame;
use crate::{Error, Result};

const VERSION: u64 = 1;
const _: () = assert!(cfg!(target_endian = "little"));

/// A segment's derived structure, as named arrays of little-endian numbers.
pub type Arrays = BTreeMap<String, Vec<u8>>;

pub(super) fn write(index: &Index) -> Arrays {
    fn array<T: Pod>(name: &str, values: &[T]) -> (String, Vec<u8>) {
        (name.into(), bytemuck::cast_slice(values).to_vec())
    }
    let (Some(clusters), Some(calibration)) = (&index.clusters, &index.calibration) else {
        return Arrays::new();
    };
    let mut arrays = Arrays::from([
        array("header", &[VERSION, calibration.samples as u64]),
        array(
            "frame",
            &[&[index.frame.scale], &index.frame.centre[..]].concat(),
        ),
        array("centres", &clusters.centres),
        array("biases", &clusters.biases),
        array("homes", &clusters.homes),
        array("recall", &calibration.curves.concat()),
    ]);
    if let Some(Graph { links, sizes }) = index.graph.get() {
        let walk = [&[f32::from(links.is_blurred)], sizes.recalls.as_flattened()];
        let links = links.by_row(&index.layout, clusters.homes.len());
        arrays.extend([array("links", &links), array("walk", &walk.concat())]);
    }
    arrays
}

pub(super) fn read(rows: &Rows<'_>, metric: Metric, arrays: &Arrays) -> Result<Option<Index>> {
    let surveyed = survey(metric, rows)?;
    if arrays.is_empty() {
        return Ok(surveyed.map(|(dim, valid)| {
            Index::new(
                metric,
                valid,
                Frame::fit(image_metric(metric), rows, 0..rows.len(), dim),
                None,
            )
        }));
    }
    let header = array(arrays, "header", |header: &[u64]| !header.is_empty())?;
    if header[0] != VERSION {
        return Err(Error::Invalid(format!(
            "the clusters have format version {}, but this release reads version {VERSION}",
            header[0]
        )));
    }
    let ([_, samples @ (1..)], Some((dim, valid))) = (&header[..], surveyed) else {
        return Err(misfit("header"));
    };
    let frame = array(arrays, "frame", |frame: &[f64]| {
        frame.len() == 1 + dim
            && (1e-300..=1e300).contains(&frame[0])
            && frame.iter().all(|value| value.is_finite())
    })?;
    let biases = array(arrays, "biases", |biases: &[f32]| {
        (1..=valid.len()).contains(&biases.len()) && biases.iter().all(|bias| bias.is_finite())
    })?;
    let lists = biases.len();
    let centres = array(arrays, "centres", |centres: &[f16]| {
        centres.len() == lists * dim && centres.iter().all(|value| value.is_finite())
    })?;
    let homes = array(arrays, "homes", |homes: &[u32]| {
        let fits = |(row, &home): (usize, &u32)| match valid.contains(row) {
            true => (home as usize) < lists,
            false => home == NONE,
        };
        let is_countable = rows.len() + 16 * lists < NONE as usize - 1024;
        is_countable
            && homes.len() == rows.len()
            && homes.iter().enumerate().all(fits)
            && !sizes(homes, lists).contains(&0)
    })?;
    let recall = array(arrays, "recall", |recall: &[f32]| {
        let is_curve = |curve: &[f32]| {
            curve.len() == lists && curve.is_sorted() && curve[0] >= 0.0 && curve[lists - 1] == 1.0
        };
        (1..=LADDER.len() * lists).contains(&recall.len()) && recall.chunks(lists).all(is_curve)
    })?;

    let frame = Frame::new(image_metric(metric), frame[1..].to_vec(), frame[0]);
    let mut index = Index::new(
        metric,
        valid,
        frame,
        Some(Clusters {
            centres,
            biases,
            homes,
        }),
    );
    index.calibration = Some(Calibration {
        samples: *samples as usize,
        curves: recall.chunks(lists).map(<[f32]>::to_vec).collect(),
    });
    if arrays.contains_key("links") || arrays.contains_key("walk") {
        index.graph = read_graph(&index, rows.len(), arrays)?.into();
    }
    Ok(Some(index))
}

fn read_graph(index: &Index, rows: usize, arrays: &Arrays) -> Result<Graph> {
    let walk = array(arrays, "walk", |walk: &[f32]| {
        walk.len() % LADDER.len() == 1 && [0.0, 1.0].contains(&walk[0])
    })?;
    let links = array(arrays, "links", |links: &[[u32; DEGREE]]| {
        links.len() == rows
    })?;
    Ok(Graph {
        links: Links::from_rows(&index.layout, &links, walk[0] == 1.0)
            .ok_or_else(|| misfit("links"))?,
        sizes: Sizes::new(walk[1..].as_chunks().0.to_vec()).ok_or_else(|| misfit("walk"))?,
    })
}

fn array<T: Pod>(arrays: &Arrays, name: &str, fits: impl Fn(&[T]) -> bool) -> Result<Vec<T>> {
    let bytes = arrays
        .get(name)
        .filter(|bytes| bytes.len().is_multiple_of(size_of::<T>()));
    let values = bytes.map(|bytes| bytemuck::pod_collect_to_vec(bytes));
    values
        .filter(|values| fits(values))
        .ok_or_else(|| misfit(name))
}

fn misfit(name: &str) -> Error {
    Error::Invalid(format!(
        "the clusters' array '{name}' is missing, or does not fit the rows"
    ))
}
