//! Times graphs, and checks the recall of a sample of their lists against a brute force.
//! `benches/graph_kernels.py` writes the inputs and runs this.
//!
//! Arguments: a file of raw `f32`, the dimension, and then any number of
//! `DEVICE:ALGORITHM:METRIC:K:RECALL:PRECISION`.

use std::error::Error;
use std::time::Instant;
use std::{env, fs, slice};

use datafusion_cuda_kernels::device::{Job, Placement};
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::graph::{Algorithm, Graph, Report};
use datafusion_cuda_kernels::neighbors::{Match, Precision, Rows, Search, Searcher};
use datafusion_cuda_kernels::vectors::Vectors;

const CHECKED_ROWS: usize = 1000;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(env::args().skip(1).filter(|text| text != "--bench"));
    let [file, dim, cases @ ..] = &arguments[..] else {
        return Err("usage: graph FILE DIM DEVICE:ALGORITHM:METRIC:K:RECALL:PRECISION...".into());
    };
    let (bytes, dim) = (fs::read(file)?, dim.parse()?);
    let rows = Rows::new([Vectors::dense(bytemuck::cast_slice::<_, f32>(&bytes), dim)]);
    let step = rows.len().div_ceil(CHECKED_ROWS);
    for case in cases {
        let (device, graph) = parse(case).ok_or_else(|| format!("{case} is no case"))?;
        // The first run on a GPU compiles kernels, and grows the pools.
        for is_timed in [false, true]
            .into_iter()
            .skip(usize::from(device == Placement::Cpu))
        {
            let (job, mut report, mut sample) = (Job::on(device), Report::default(), Vec::new());
            let (start, whole) = (Instant::now(), 0..rows.len());
            let parts = slice::from_ref(&whole);
            graph.build(&job, &rows, parts, &mut report, &mut |lists| {
                let checked = lists.iter().filter(|list| list.source % step == 0);
                sample.extend(checked.map(|list| (list.source as u32, list.others.to_vec())));
                Ok(())
            })?;
            let millis = 1e3 * start.elapsed().as_secs_f64();
            if is_timed {
                let ways = report.ways().into_iter().filter(|way| way.1 > 0);
                println!(
                    "d{dim} {case:<36}{millis:>9.0} ms, recall {:.3} (estimated {:.3}, seeded {:.3}), {} rounds, \
                     {} rows as halves, {} MB, {:?}",
                    recall(device, &graph, &rows, &sample)?,
                    report.estimated_recall(),
                    report.seeded / report.by_descent.max(1) as f64,
                    report.rounds,
                    report.in_half_precision,
                    job.budget().peak() >> 20,
                    Vec::from_iter(ways),
                );
            }
        }
    }
    Ok(())
}

fn parse(case: &str) -> Option<(Placement, Graph)> {
    let [device, algorithm, metric, k, recall, precision] = Vec::from_iter(case.split(':'))[..]
    else {
        return None;
    };
    let search = Search {
        precision: match precision {
            "fp16" => Precision::Half,
            "fp32" => Precision::Single,
            _ => Precision::Auto,
        },
        ..Search::nearest(Metric::parse(metric, None).ok()?, k.parse().ok()?)
    };
    let graph = Graph {
        recall: recall.parse().ok()?,
        algorithm: (Algorithm::ALL.into_iter()).find(|known| known.name() == algorithm)?,
        ..Graph::exact(search)
    };
    Some((device.parse().ok()?, graph))
}

/// The share of the sample's neighbours that are no farther than the true k-th.
fn recall(
    device: Placement,
    graph: &Graph,
    rows: &Rows<'_>,
    sample: &[(u32, Vec<Match>)],
) -> Result<f64, Box<dyn Error>> {
    let Search { metric, k, .. } = graph.search;
    let sources = Vec::from_iter(sample.iter().map(|list| list.0));
    let mut searcher = Searcher::new(
        &Job::on(device),
        rows.clone(),
        Search::nearest(metric, k + 1),
    )?;
    let (truth, mut hits) = (searcher.search_all(&rows.clone().ordered(&sources))?, 0);
    for ((source, list), mut truth) in sample.iter().zip(truth) {
        assert!(
            list.len() == k && list.is_sorted_by(|a, b| (a.distance, a.row) < (b.distance, b.row))
        );
        truth.retain(|found| found.row != *source as usize);
        let last = truth[k - 1].distance;
        hits += list.partition_point(|found| found.distance <= last + 1e-12 * last.abs());
    }
    Ok(hits as f64 / (sample.len() * k) as f64)
}
