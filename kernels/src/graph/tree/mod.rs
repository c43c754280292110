//! Exact lists for rows of up to four values, from a k-d tree for each part.
//!
//! The tree holds images of the rows, chosen so that rows within a distance d have images within
//! [`Reach::at`]`(d)` of each other along every axis. Nothing is squared, so no scale overflows. Each row that
//! passes that test is measured by the metric's own formula.

mod cpu;
mod gpu;
mod select;

use std::ops::Range;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::Sink;
use super::lists::{Lists, Matches, Rooms};
use crate::Result;
use crate::device::Job;
use crate::distance::{Embedding, Metric};
use crate::neighbors::{Rows, Search};
use crate::vectors::Values;
pub(crate) use gpu::programs;
use select::select;

const AXES: usize = 4;
const LEAF_POINTS: usize = 16;
/// A node is split along the axis on which this many of its points spread most.
const SPREAD_SAMPLE: usize = 32;
/// Smaller subtrees are built by one thread.
const PARALLEL_POINTS: usize = 4096;
/// The room for the lists of one wave: 32 MiB.
const WAVE_MATCHES: usize = 1 << 21;
/// Under a radius, lists first get this much room.
const FIRST_WIDTH: usize = 32;

type Coordinates = [f64; AXES];

/// The struct of `tree.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Point {
    image: Coordinates,
    row: u32,
    root: u32,
}

/// The struct of `tree.cu`. A node's left child follows it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Node {
    low: Coordinates,
    high: Coordinates,
    first: u32,
    end: u32,
    /// How many nodes later the right child is; 0 in a leaf.
    right: u32,
    /// Among copies only the lowest rows matter, and this finds them without reading the rest.
    least_row: u32,
}

/// The struct of `tree.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Reach {
    linear: f64,
    root: f64,
    /// The absolute error of a formula that cancels, as an error of the squared distance of images.
    noise: f64,
}

impl Reach {
    fn of(metric: Metric) -> Option<Self> {
        const NOISE: f64 = 256.0 * f64::EPSILON;
        let (linear, root, noise) = match metric {
            Metric::L1 | Metric::L2 | Metric::Chebyshev | Metric::Minkowski(_) => (1.0, 0.0, 0.0),
            Metric::SquaredL2 => (0.0, 1.0, f64::MIN_POSITIVE),
            Metric::Cosine | Metric::Correlation => (0.0, 2.0, NOISE),
            Metric::Hellinger => (2f64.sqrt(), 0.0, NOISE),
            Metric::Haversine => (1.0, 0.0, NOISE),
            _ => return None,
        };
        Some(Self {
            linear,
            root,
            noise,
        })
    }

    /// NaN, which no gap exceeds, stands for no limit.
    fn at(&self, distance: f64) -> f64 {
        let distance = distance.max(0.0);
        (self.linear * distance + (self.root * distance + self.noise).sqrt()) * (1.0 + 1e-9)
    }
}

pub(super) struct Forest {
    metric: Metric,
    dim: usize,
    reach: Reach,
    nodes: Vec<Node>,
    /// The valid rows, leaf by leaf.
    points: Vec<Point>,
    /// The points' own values, unless those are their images.
    values: Vec<Coordinates>,
    longest_part: usize,
}

impl Forest {
    /// Builds the trees, if the metric and the length of the rows allow it.
    pub fn plant(
        job: &Job,
        metric: Metric,
        rows: &Rows<'_>,
        dim: usize,
        parts: &[Range<usize>],
    ) -> Result<Option<Self>> {
        let Some(mut reach) = Reach::of(metric).filter(|_| dim <= AXES) else {
            return Ok(None);
        };
        let valid = rows.validate(metric, Some(dim))?;
        let point = |row: usize| Point {
            image: match valid[row] {
                true => image(metric, rows.row(row)),
                false => [0.0; AXES],
            },
            row: row as u32,
            root: 0,
        };
        let mut points: Vec<_> = (0..rows.len()).into_par_iter().map(point).collect();
        if valid.contains(&false) {
            points.retain(|point| valid[point.row as usize]);
        }
        let count =
            |part: &Range<usize>| valid[part.clone()].iter().filter(|valid| **valid).count();
        let sizes: Vec<_> = parts.iter().map(count).filter(|&size| size > 0).collect();
        let mut nodes = bytemuck::zeroed_vec(sizes.iter().map(|&size| node_count(size)).sum());

        let (mut trees, mut first, mut root) = (Vec::new(), 0, 0);
        let (mut later_points, mut later_nodes) = (&mut points[..], &mut nodes[..]);
        for &size in &sizes {
            let (own_points, own_nodes);
            (own_points, later_points) = later_points.split_at_mut(size);
            (own_nodes, later_nodes) = later_nodes.split_at_mut(node_count(size));
            trees.push((own_points, own_nodes, first, root));
            (first, root) = (first + size, root + node_count(size) as u32);
        }
        (trees.into_par_iter())
            .for_each(|(points, nodes, first, root)| grow(points, nodes, first, root));
        job.check()?;

        let values: Vec<_> = match is_embedded(metric) {
            true => (points
                .par_iter()
                .map(|point| widen(rows.row(point.row as usize))))
            .collect(),
            false => Vec::new(),
        };
        if metric == Metric::Haversine {
            // The difference of two angles is rounded in proportion to their size.
            let largest = values
                .as_flattened()
                .iter()
                .fold(1.0, |most, angle| angle.abs().max(most));
            reach.noise *= largest;
        }
        Ok(Some(Self {
            metric,
            dim,
            reach,
            nodes,
            points,
            values,
            longest_part: sizes.into_iter().max().unwrap_or(0),
        }))
    }

    pub fn len(&self) -> usize {
        self.points.len()
    }

    /// Finds the lists in waves of points that lie together. Under a radius, a wave in which a list
    /// fills its room is done again, shorter and with more.
    pub fn search(&self, job: &Job, search: &Search, sink: Sink<'_>) -> Result<()> {
        let k = search.k.min(self.longest_part.saturating_sub(1)).max(1);
        let nanos = self.len() * (600 + 150 * k.min(FIRST_WIDTH)) / rayon::current_num_threads();
        let saving = Duration::from_nanos(nanos as u64).saturating_sub(Duration::from_millis(2));
        let mut device = None;
        if let Some(stream) = job.place(saving)? {
            match gpu::Resident::upload(&stream, self) {
                Ok(resident) => device = Some(resident),
                Err(error) => job.fall_back(error)?,
            }
        }
        let room =
            (job.budget().limit()).map_or(WAVE_MATCHES, |limit| WAVE_MATCHES.min(limit / 64));
        let least_width = if search.radius < f64::INFINITY {
            k.min(FIRST_WIDTH)
        } else {
            k
        };
        let (mut next, mut width, rooms) = (0, least_width, Rooms::default());
        while next < self.len() {
            let wave = next..self.len().min(next + (room / width).max(1));
            let mut matches = rooms.take(wave.len() * width);
            let on_gpu =
                (device.as_ref()).map(|device| device.search(&wave, search.radius, &mut matches));
            let counts = match on_gpu {
                Some(Ok(found)) => found,
                Some(Err(error)) => {
                    job.fall_back(error)?;
                    device = None;
                    continue;
                }
                None => cpu::search(job, self, &wave, search.radius, &mut matches)?,
            };
            let longest = counts.iter().max().map_or(0, |&count| count as usize);
            if longest == width && width < k {
                width = k.min(4 * width);
                continue;
            }
            next = wave.end;
            let sources = self.points[wave].iter().map(|point| point.row).collect();
            sink(Lists::new(
                sources,
                Matches::Padded {
                    width,
                    counts,
                    matches,
                },
            ))?;
            width = (2 * longest).clamp(least_width, k);
        }
        Ok(())
    }
}

fn is_embedded(metric: Metric) -> bool {
    let is_plain = |embedding| {
        matches!(
            embedding,
            Embedding::Euclidean | Embedding::SquaredEuclidean
        )
    };
    metric == Metric::Haversine || !metric.embedding().is_none_or(is_plain)
}

fn widen(row: Values<'_>) -> Coordinates {
    let mut values = [0.0; AXES];
    row.write_f64(&mut values[..row.len()]);
    values
}

fn image(metric: Metric, row: Values<'_>) -> Coordinates {
    let mut image = widen(row);
    if metric == Metric::Haversine {
        let ((north, across), (east, ahead)) = (image[0].sin_cos(), image[1].sin_cos());
        image = [across * ahead, across * east, north, 0.0];
    } else if let Some(embedding) = metric.embedding().filter(|_| is_embedded(metric)) {
        embedding.apply(row, &mut image[..row.len()]);
    }
    image
}

/// The nodes of a tree whose leaves are all at one depth.
fn node_count(points: usize) -> usize {
    2 * points.div_ceil(LEAF_POINTS).next_power_of_two() - 1
}

/// Fills `nodes` with the subtree of `points`, which start at `first` among all the points.
fn grow(points: &mut [Point], nodes: &mut [Node], first: usize, root: u32) {
    let (node, children) = nodes.split_at_mut(1);
    let mut own = match children.is_empty() {
        true => {
            points.iter_mut().for_each(|point| point.root = root);
            enclose(points.iter().map(Node::around))
        }
        false => {
            let step = points.len().div_ceil(SPREAD_SAMPLE);
            let sample = enclose(points.iter().step_by(step).map(Node::around));
            let spread = |axis: &usize| sample.high[*axis] - sample.low[*axis];
            let axis = (0..AXES)
                .max_by(|a, b| spread(a).total_cmp(&spread(b)))
                .unwrap_or(0);
            let half = points.len() / 2;
            select(points, half, |a, b| {
                (a.image[axis].total_cmp(&b.image[axis])).then(a.row.cmp(&b.row))
            });
            let (low, high) = points.split_at_mut(half);
            let (left, right) = children.split_at_mut(children.len() / 2);
            if half < PARALLEL_POINTS {
                grow(low, left, first, root);
                grow(high, right, first + half, root);
            } else {
                rayon::join(
                    || grow(low, left, first, root),
                    || grow(high, right, first + half, root),
                );
            }
            Node {
                right: 1 + left.len() as u32,
                ..enclose([left[0], right[0]].into_iter())
            }
        }
    };
    (own.first, own.end) = (first as u32, (first + points.len()) as u32);
    node[0] = own;
}

impl Node {
    fn around(point: &Point) -> Self {
        Self {
            low: point.image,
            high: point.image,
            least_row: point.row,
            ..Self::zeroed()
        }
    }
}

fn enclose(nodes: impl Iterator<Item = Node>) -> Node {
    let join = |a: Node, b: Node| Node {
        low: std::array::from_fn(|axis| a.low[axis].min(b.low[axis])),
        high: std::array::from_fn(|axis| a.high[axis].max(b.high[axis])),
        least_row: a.least_row.min(b.least_row),
        ..Node::zeroed()
    };
    nodes.reduce(join).unwrap_or_else(Node::zeroed)
}
