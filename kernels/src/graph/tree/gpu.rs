//! The walk of a tree on the GPU.

use std::ops::Range;

use super::{AXES, Coordinates, Forest, Node, Point, is_embedded};
use crate::Result;
use crate::device::{Buffer, Launch, Program, Source, Stream};
use crate::distance::Metric;
use crate::distance::gpu::{METRICS_HEADER, PAIR_HEADER};
use crate::neighbors::Match;

static SOURCE: Source = Source {
    name: "graph_tree",
    code: include_str!("tree.cu"),
    headers: &[PAIR_HEADER, METRICS_HEADER],
};

const THREADS: usize = 64;

fn program(metric: Metric, dim: usize) -> Program {
    Program::new(&SOURCE)
        .define("METRIC", metric.cuda_type())
        .define("EMBEDDED", u8::from(is_embedded(metric)))
        .define("AXES", AXES)
        .define(
            "USED_AXES",
            if metric == Metric::Haversine { 3 } else { dim },
        )
        .define("ROW_VALUES", dim)
}

pub(crate) fn programs() -> Vec<Program> {
    vec![program(Metric::L2, 4), program(Metric::Haversine, 2)]
}

/// A forest on the device.
pub(super) struct Resident<'a> {
    forest: &'a Forest,
    nodes: Buffer<Node>,
    points: Buffer<Point>,
    values: Buffer<Coordinates>,
}

impl<'a> Resident<'a> {
    pub fn upload(stream: &Stream, forest: &'a Forest) -> Result<Self> {
        Ok(Self {
            forest,
            nodes: stream.upload(&forest.nodes)?,
            points: stream.upload(&forest.points)?,
            values: stream.upload(&forest.values)?,
        })
    }

    /// Writes each point's list to an equal share of `found`, and returns their lengths.
    pub fn search(
        &self,
        wave: &Range<usize>,
        radius: f64,
        found: &mut [Match],
    ) -> Result<Vec<u32>> {
        let width = found.len() / wave.len();
        let Forest {
            metric, dim, reach, ..
        } = *self.forest;
        let stream = self.nodes.stream();
        let (counts, matches) = (stream.alloc(wave.len())?, stream.zeros(found.len())?);
        let shape = [wave.start, wave.len(), width].map(|size| size as u32);
        let p = metric.p().unwrap_or(0.0);
        // SAFETY: the wave lies within the points, and each of its points has `width` matches of room.
        unsafe {
            stream.launch(
                stream.kernel(&program(metric, dim), "walk")?,
                Launch::covering(wave.len(), THREADS),
                &[
                    &self.nodes,
                    &self.points,
                    &self.values,
                    &reach,
                    &p,
                    &radius,
                    &shape[0],
                    &shape[1],
                    &shape[2],
                    &counts,
                    &matches,
                ],
            )
        }?;
        stream.download_into(&matches, 0, found)?;
        stream.download(&counts)
    }
}
