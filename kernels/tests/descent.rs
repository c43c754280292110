//! NN-Descent against a brute force.

use std::f64::consts::PI;

use datafusion_cuda_kernels::Error;
use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::graph::{Algorithm, Graph, Report};
use datafusion_cuda_kernels::neighbors::{Precision, Rows, Search};
use datafusion_cuda_kernels::vectors::Vectors;

use crate::Suite;
use crate::graph::{brute_force, build, check_shape, dense, recall, whole};
use crate::neighbors::{HOSTILE, PLAIN, generate};

pub fn add(suite: &mut Suite) {
    suite.on_both("descent::meets_the_recall", meets_the_recall);
    suite.on_both("descent::any_k", any_k);
    suite.on_both("descent::every_metric", every_metric);
    suite.on_both("descent::hostile_data", hostile_data);
    suite.on_both("descent::precision_matters", precision_matters);
    suite.on_both("descent::repeats_and_stops", repeats_and_stops);
    suite.on_both("descent::options", options);
    suite.on_cpu("descent::is_chosen_if_it_pays", is_chosen_if_it_pays);
    suite.on_gpu("descent::overlapping_parts", overlapping_parts);
    suite.on_gpu("descent::huge::a_million_rows", a_million_rows);
}

fn descent(metric: Metric, k: usize, recall: f64) -> Graph {
    Graph {
        recall,
        algorithm: Algorithm::NnDescent,
        ..Graph::exact(Search::nearest(metric, k))
    }
}

/// The recall, which the estimate must agree with.
fn reached(job: &Job, graph: &Graph, rows: &Rows<'_>) -> (f64, Report) {
    let (found, report) = build(job, graph, rows, &whole(rows));
    let (reached, estimate) = (recall(graph, rows, &found), report.estimated_recall());
    assert!(
        report.by_descent > rows.len() / 2 && report.rounds > 0,
        "{report:?}"
    );
    assert!(
        (reached - estimate).abs() < 0.03,
        "{graph:?}: {reached}, estimated at {estimate}"
    );
    (reached, report)
}

fn meets(job: &Job, graph: &Graph, rows: &Rows<'_>) -> Report {
    let (reached, report) = reached(job, graph, rows);
    assert!(reached >= graph.recall - 0.01, "{graph:?}: {reached}");
    report
}

/// Two interleaved half circles with noise, as scikit-learn makes them.
fn moons(rows: usize) -> Vec<f64> {
    let mut values = generate(7, rows, 2, PLAIN);
    for (row, point) in values.chunks_mut(2).enumerate() {
        let (sin, cos) = (PI * (row / 2) as f64 / (rows / 2) as f64).sin_cos();
        let (x, y) = [(cos, sin), (1.0 - cos, 0.5 - sin)][row % 2];
        (point[0], point[1]) = (x + 0.1 * point[0], y + 0.1 * point[1]);
    }
    values
}

fn meets_the_recall(job: &Job) {
    let noise = generate(3, 3000, 24, PLAIN);
    let pairs = [&noise[..2000 * 24], &noise[..1000 * 24]].concat();
    let pile = [&noise[..2000 * 24], &noise[..24].repeat(1000)].concat();
    let unequal = generate(3, 3000, 24, |row, _, x| x * (1 + row % 50) as f64);
    for (values, metric, wanted) in [
        (&noise, Metric::L2, 0.9),
        (&noise, Metric::Cosine, 0.99),
        (&pairs, Metric::L2, 0.95),
        (&pile, Metric::L2, 0.99),
        (&unequal, Metric::Dot, 0.95),
    ] {
        let report = meets(job, &descent(metric, 16, wanted), &dense(values, 24));
        assert!(report.seeded < 0.8 * 3000.0, "the seeds did the work");
        assert!(report.rounds < 20, "{report:?}");
    }
}

fn any_k(job: &Job) {
    let offset = generate(4, 6401, 32, |_, _, x| 100.0 + x);
    for (rows, k) in [
        (6400, 16),
        (6401, 40),
        (1500, 1),
        (1500, 64),
        (1500, 96),
        (600, 256),
    ] {
        let graph = descent(Metric::L2, k, 0.95);
        meets(job, &graph, &dense(&offset[..32 * rows], 32));
        meets(job, &graph, &dense(&moons(rows), 2));
    }
}

fn a_million_rows(job: &Job) {
    let graph = descent(Metric::L2, 16, 0.95);
    meets(job, &graph, &dense(&moons(1_000_000), 2));
    let offset = generate(4, 200_000, 32, |_, _, x| 100.0 + x);
    meets(job, &graph, &dense(&offset, 32));
}

/// A thread each, as most of the time goes on compiling kernels.
fn every_metric(job: &Job) {
    let one = |metric| {
        let dim = if metric == Metric::Haversine { 2 } else { 37 };
        let values = generate(
            1,
            700,
            dim,
            |_, k, x| if k == 0 { x.exp() } else { x.max(0.0) },
        );
        let bytes = Vec::from_iter(values.iter().map(|value| (value * 99.0) as u8));
        let rows = match metric {
            Metric::BitHamming | Metric::Hamming => Rows::new([Vectors::dense(&bytes[..], dim)]),
            _ => dense(&values, dim),
        };
        meets(job, &descent(metric, 8, 0.97), &rows);
    };
    std::thread::scope(|scope| {
        for &metric in Metric::ALL {
            scope.spawn(move || one(metric));
        }
    });
}

fn hostile_data(job: &Job) {
    for (seed, (name, shape)) in (0..).zip(HOSTILE) {
        let values = generate(seed, 500, 9, shape);
        let (reached, _) = reached(job, &descent(Metric::L2, 12, 0.95), &dense(&values, 9));
        assert!(reached >= 0.94, "{name}: {reached}");
    }
}

/// Two small clouds, far apart: no centre is near both.
fn precision_matters(job: &Job) {
    let values = generate(5, 2000, 16, |row, _, x| x + (row / 1000) as f64 * 20_000.0);
    let [half, single, auto] =
        [Precision::Half, Precision::Single, Precision::Auto].map(|precision| {
            let mut graph = descent(Metric::L2, 10, 0.95);
            graph.search.precision = precision;
            reached(job, &graph, &dense(&values, 16))
        });
    assert!(
        half.0 < 0.9 && single.0 >= 0.94 && auto.0 >= 0.94,
        "{half:?} {single:?} {auto:?}"
    );
    assert_eq!(
        [half, single, auto].map(|run| run.1.in_half_precision),
        [2000, 0, 0]
    );

    let values = generate(5, 2000, 16, PLAIN);
    let report = meets(job, &descent(Metric::L2, 10, 0.95), &dense(&values, 16));
    assert_eq!(report.in_half_precision, 2000);
}

fn repeats_and_stops(job: &Job) {
    let values = generate(6, 4000, 70, PLAIN);
    let (rows, graph) = (dense(&values, 70), descent(Metric::L2, 10, 0.8));
    let run = || build(job, &graph, &rows, &whole(&rows));
    assert!(run() == run(), "the graph does not repeat");
    let mut refuse = |_| Err(Error::Cancelled);
    let stopped = graph.build(
        job,
        &rows,
        &whole(&rows),
        &mut Report::default(),
        &mut refuse,
    );
    assert!(matches!(stopped, Err(Error::Cancelled)));
}

/// Parts, invalid rows, the row itself, and a radius that leaves lists empty or longer than descent's.
fn options(job: &Job) {
    let mut values = generate(8, 2000, 5, PLAIN);
    (values.iter_mut().step_by(333)).for_each(|value| *value = f64::NAN);
    let (rows, parts) = (dense(&values, 5), [0..50, 50..700, 700..2000]);
    for (k, radius) in [(7, f64::INFINITY), (7, 0.7), (usize::MAX, 1.2)] {
        let mut graph = descent(Metric::L2, k, 0.99);
        (graph.include_self, graph.search.radius) = (true, radius);
        let (found, report) = build(job, &graph, &rows, &parts);
        assert!(report.by_descent > 1000 && report.by_scan >= 49);
        let (mut hits, mut all) = (0, 0);
        for part in &parts {
            for source in part.clone() {
                let expected = brute_force(&graph, &rows, part.clone(), source);
                assert_eq!(found[source].is_some(), expected.is_some());
                let (list, expected) = (
                    found[source].as_deref().unwrap_or_default(),
                    expected.unwrap_or_default(),
                );
                check_shape(&graph, source, list);
                assert!(list.len() <= expected.len());
                assert!(
                    list.iter()
                        .all(|found| part.contains(&found.row) && found.distance <= radius)
                );
                hits += expected
                    .iter()
                    .filter(|true_one| list.iter().any(|found| found.row == true_one.row))
                    .count();
                all += expected.len();
            }
        }
        assert!(
            hits as f64 >= 0.98 * all as f64,
            "{hits} of {all} within {radius}"
        );
    }
}

/// Under `l1` the exact scan is slow, so descent pays on few rows.
fn is_chosen_if_it_pays(job: &Job) {
    let graph = Graph {
        algorithm: Algorithm::Auto,
        ..descent(Metric::L1, 4, 0.995)
    };
    meets(job, &graph, &dense(&generate(10, 26_000, 5, PLAIN), 5));
}

fn overlapping_parts(job: &Job) {
    let limited = Job::new(job.placement(), job.budget().with_limit(Some(12 << 20)));
    let values = generate(9, 30_000, 100, |row, k, x| {
        x * if k < 4 { 10.0 } else { 0.3 } + (row % 3 * 20) as f64
    });
    let (rows, graph) = (dense(&values, 100), descent(Metric::L2, 10, 0.95));
    let report = meets(&limited, &graph, &rows);
    assert!(report.rounds > 4 * meets(job, &graph, &rows).rounds);
}
