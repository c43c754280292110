//! Graphs and components against a brute force over all pairs.

use std::collections::HashSet;
use std::ops::Range;

use datafusion_cuda_kernels::Error;
use datafusion_cuda_kernels::device::{Job, Placement};
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::graph::{Algorithm, Graph, Report, components};
use datafusion_cuda_kernels::neighbors::{Match, Precision, Rows, Search};
use datafusion_cuda_kernels::vectors::Vectors;
use rand::prelude::*;
use rayon::prelude::*;

use crate::Suite;
use crate::neighbors::{HOSTILE, PLAIN, generate};

pub fn add(suite: &mut Suite) {
    suite.on_both("graph::hostile_data", hostile_data);
    suite.on_both("graph::every_metric", every_metric);
    suite.on_both("graph::random_options", random_options);
    suite.on_both("graph::copies_are_not_quadratic", copies_are_not_quadratic);
    suite.on_both("graph::clusters_meet_the_recall", clusters_meet_the_recall);
    suite.on_both(
        "graph::clusters_are_chosen_if_they_pay",
        clusters_are_chosen_if_they_pay,
    );
    suite.on_both(
        "graph::clusters_with_a_long_tail",
        clusters_with_a_long_tail,
    );
    suite.on_both("graph::components_of_crowds", components_of_crowds);
    suite.on_both(
        "graph::clusters_under_a_wide_radius",
        clusters_under_a_wide_radius,
    );
    suite.on_gpu("graph::each_pair_once", each_pair_once);
    suite.on_both("graph::a_small_memory_limit", a_small_memory_limit);
}

pub type Adjacency = Vec<Option<Vec<Match>>>;

pub fn dense(values: &[f64], dim: usize) -> Rows<'_> {
    Rows::new([Vectors::dense(values, dim)])
}

pub fn whole(rows: &Rows<'_>) -> Vec<Range<usize>> {
    std::iter::once(0..rows.len()).collect()
}

pub fn build(
    job: &Job,
    graph: &Graph,
    rows: &Rows<'_>,
    parts: &[Range<usize>],
) -> (Adjacency, Report) {
    let (mut all, mut report) = (vec![None; rows.len()], Report::default());
    let built = graph.build(job, rows, parts, &mut report, &mut |lists| {
        for list in lists.iter() {
            let matches = list.own.iter().chain(list.others).copied().collect();
            assert!(
                all[list.source].replace(matches).is_none(),
                "a row has two lists"
            );
        }
        Ok(())
    });
    built.unwrap();
    assert_eq!(report.valid_rows(), all.iter().flatten().count());
    (all, report)
}

pub fn brute_force(
    graph: &Graph,
    rows: &Rows<'_>,
    part: Range<usize>,
    source: usize,
) -> Option<Vec<Match>> {
    let Search {
        metric, k, radius, ..
    } = graph.search;
    let measure = |row| {
        let distance = metric.distance(rows.row(source), rows.row(row)).unwrap();
        distance.map(|distance| Match { distance, row })
    };
    let own = measure(source)?;
    let others = part.filter(|&row| row != source).filter_map(measure);
    let mut all: Vec<_> = others.filter(|found| found.distance <= radius).collect();
    all.sort_by(|a, b| a.distance.partial_cmp(&b.distance).unwrap());
    all.splice(0..0, graph.include_self.then_some(own));
    all.truncate(k);
    Some(all)
}

/// Rows may change places only where their distances differ by rounding.
fn check(job: &Job, graph: &Graph, rows: &Rows<'_>, parts: &[Range<usize>], what: &str) -> Report {
    let (found, report) = build(job, graph, rows, parts);
    let metric = graph.search.metric;
    let is_close =
        |a: f64, b: f64| a == b || (a - b).abs() <= 1e-11 * a.abs().max(b.abs()) + floor(metric);
    for part in parts {
        part.clone().into_par_iter().for_each(|source| {
            let (found, expected) = (
                &found[source],
                brute_force(graph, rows, part.clone(), source),
            );
            let context =
                || format!("{what}, {graph:?}, row {source}: {found:?} against {expected:?}");
            assert_eq!(
                found.as_ref().map(Vec::len),
                expected.as_ref().map(Vec::len),
                "{}",
                context()
            );
            for (found, expected) in found.iter().flatten().zip(expected.iter().flatten()) {
                let real = metric
                    .distance(rows.row(source), rows.row(found.row))
                    .unwrap()
                    .unwrap();
                assert!(
                    is_close(found.distance, expected.distance) && is_close(found.distance, real),
                    "{}",
                    context()
                );
                let is_copy = rows.row(found.row) == rows.row(expected.row);
                assert!(found.row == expected.row || !is_copy, "{}", context());
            }
            check_shape(graph, source, found.as_deref().unwrap_or_default());
        });
    }
    report
}

/// The absolute error of the formulas that cancel.
fn floor(metric: Metric) -> f64 {
    match metric {
        Metric::L2 | Metric::SquaredL2 | Metric::L1 | Metric::Chebyshev => 0.0,
        Metric::Hellinger | Metric::JensenShannon => 1e-7,
        _ => 1e-12,
    }
}

pub fn check_shape(graph: &Graph, source: usize, list: &[Match]) {
    let others = &list[usize::from(graph.include_self).min(list.len())..];
    assert!(others.is_sorted_by(|a, b| (a.distance, a.row) < (b.distance, b.row)));
    assert!(others.iter().all(|found| found.row != source));
    assert!(graph.search.metric == Metric::Dot || others.iter().all(|found| found.distance >= 0.0));
}

fn hostile_data(job: &Job) {
    for (seed, (name, shape)) in (0..).zip(HOSTILE) {
        for (dim, metric) in [
            (2, Metric::L2),
            (4, Metric::SquaredL2),
            (3, Metric::L1),
            (9, Metric::L2),
        ] {
            let values = generate(seed, 400, dim, shape);
            let rows = dense(&values, dim);
            let report = check(
                job,
                &Graph::exact(Search::nearest(metric, 12)),
                &rows,
                &whole(&rows),
                name,
            );
            assert_eq!(report.by_tree, if dim <= 4 { 400 } else { 0 });
        }
    }
}

/// A thread each, as most of the time goes on compiling kernels.
fn every_metric(job: &Job) {
    std::thread::scope(|scope| {
        for &metric in Metric::ALL {
            scope.spawn(move || one_metric(job, metric));
        }
    });
}

fn one_metric(job: &Job, metric: Metric) {
    let dim = if metric == Metric::Haversine { 2 } else { 3 };
    let mut values = generate(1, 300, dim, PLAIN);
    let bytes: Vec<_> = values.iter().map(|value| value.to_bits() as u8).collect();
    // Some rows are invalid under every metric, and the negative ones under some.
    values
        .iter_mut()
        .for_each(|value| *value = 2.0 * *value + 3.0);
    values
        .iter_mut()
        .step_by(101)
        .for_each(|value| *value = f64::NAN);
    let rows = match metric {
        Metric::BitHamming => Rows::new([Vectors::dense(&bytes[..], dim)]),
        _ => dense(&values, dim),
    };
    let graph = Graph::exact(Search::nearest(metric, 5));
    check(job, &graph, &rows, &whole(&rows), "exact");
    let algorithm = Algorithm::Ivf;
    check(
        job,
        &Graph { algorithm, ..graph },
        &rows,
        &whole(&rows),
        "every cluster",
    );
}

fn random_options(job: &Job) {
    let mut rng = StdRng::seed_from_u64(2);
    for seed in 0..40 {
        let (len, dim) = (rng.random_range(1..500), *[2, 7].choose(&mut rng).unwrap());
        let (name, shape) = *[HOSTILE[0], HOSTILE[9], HOSTILE[10]]
            .choose(&mut rng)
            .unwrap();
        let mut values = generate(seed, len, dim, shape);
        values
            .iter_mut()
            .skip(7)
            .step_by(97)
            .for_each(|value| *value = f64::INFINITY);
        let mut cuts: Vec<_> = (0..seed % 4 * 3)
            .map(|_| rng.random_range(0..len))
            .chain([0, len])
            .collect();
        cuts.sort_unstable();
        cuts.dedup();
        let parts: Vec<_> = cuts.windows(2).map(|cut| cut[0]..cut[1]).collect();
        let graph = Graph {
            search: Search {
                radius: *[0.0, 1.0, 3.0, f64::INFINITY, f64::INFINITY]
                    .choose(&mut rng)
                    .unwrap(),
                precision: *[Precision::Auto, Precision::Auto, Precision::Half]
                    .choose(&mut rng)
                    .unwrap(),
                ..Search::nearest(
                    Metric::L2,
                    *[1, 2, 33, 200, usize::MAX].choose(&mut rng).unwrap(),
                )
            },
            include_self: rng.random(),
            recall: 1.0,
            algorithm: *Algorithm::ALL.choose(&mut rng).unwrap(),
        };
        check(job, &graph, &dense(&values, dim), &parts, name);
    }
}

/// A walk that read every copy would take minutes.
fn copies_are_not_quadratic(job: &Job) {
    let values = vec![0.25; 2 * 200_000];
    let rows = dense(&values, 2);
    let (found, _) = build(
        job,
        &Graph::exact(Search::nearest(Metric::Haversine, 2)),
        &rows,
        &whole(&rows),
    );
    for (source, list) in found.into_iter().enumerate() {
        let lowest = (0..3).filter(|&row| row != source).take(2);
        assert!(list.unwrap().iter().map(|found| found.row).eq(lowest));
    }
}

/// The share of a sample's neighbours that are no farther than the true k-th.
pub fn recall(graph: &Graph, rows: &Rows<'_>, found: &Adjacency) -> f64 {
    let sample: Vec<_> = (0..rows.len()).step_by(rows.len().div_ceil(500)).collect();
    let hits = |&source: &usize| {
        let expected = brute_force(graph, rows, 0..rows.len(), source).unwrap();
        let (list, kth) = (
            found[source].as_ref().unwrap(),
            expected[expected.len() - 1].distance,
        );
        list.iter()
            .filter(|found| found.distance <= kth + 1e-12 * kth.abs())
            .count()
    };
    for (source, list) in found.iter().enumerate() {
        assert_eq!(list.as_ref().unwrap().len(), graph.search.k);
        check_shape(graph, source, list.as_ref().unwrap());
    }
    sample.par_iter().map(hits).sum::<usize>() as f64 / (sample.len() * graph.search.k) as f64
}

fn clusters_meet_the_recall(job: &Job) {
    let noise = generate(3, 4001, 16, PLAIN);
    let offset: Vec<_> = noise.iter().map(|value| value + 100.0).collect();
    let copies = [&noise[..2667 * 16], &noise[..1334 * 16]].concat();
    let unequal: Vec<_> = (noise.iter().enumerate())
        .map(|(index, value)| value * (1 + index / 16 % 50) as f64)
        .collect();
    for (values, metric, k, wanted) in [
        (&noise, Metric::Cosine, 10, 0.9),
        (&offset, Metric::L2, 40, 0.95),
        (&copies, Metric::L2, 16, 0.99),
        (&noise, Metric::L1, 5, 0.9),
        (&unequal, Metric::Dot, 10, 0.9),
    ] {
        let graph = Graph {
            recall: wanted,
            algorithm: Algorithm::Ivf,
            ..Graph::exact(Search::nearest(metric, k))
        };
        let rows = dense(values, 16);
        let (found, report) = build(job, &graph, &rows, &whole(&rows));
        let (reached, estimate) = (recall(&graph, &rows, &found), report.estimated_recall());
        assert_eq!(report.by_clusters, rows.len());
        assert!(
            reached >= wanted - 0.01 && (reached - estimate).abs() < 0.02,
            "{metric}: {reached}, estimated at {estimate}"
        );
        assert!(
            metric == Metric::Dot || wanted > 0.95 || reached < 1.0,
            "{metric}: the search was exact"
        );
    }
}

/// Five rows in seven lie in tight clumps. The others are noise, whose neighbours are in any cluster at all.
fn clusters_with_a_long_tail(job: &Job) {
    let (dim, noise) = (200, generate(7, 6000, 200, PLAIN));
    let value = |(index, value): (usize, &f64)| match index / dim {
        row if row % 7 < 2 => *value,
        row => 3.0 * noise[row % 50 * dim + index % dim] + 0.01 * value,
    };
    let values = Vec::from_iter(noise.iter().enumerate().map(value));
    let graph = Graph {
        recall: 0.85,
        algorithm: Algorithm::Ivf,
        ..Graph::exact(Search::nearest(Metric::Cosine, 10))
    };
    let rows = dense(&values, dim);
    let (found, report) = build(job, &graph, &rows, &whole(&rows));
    let (reached, estimate) = (recall(&graph, &rows, &found), report.estimated_recall());
    assert!(
        (0.84..0.97).contains(&reached) && (reached - estimate).abs() < 0.04,
        "{reached}, estimated at {estimate}"
    );
}

fn clusters_are_chosen_if_they_pay(job: &Job) {
    let values = generate(4, 50_000, 5, PLAIN);
    let rows = dense(&values, 5);
    let graph = Graph {
        recall: 0.9,
        ..Graph::exact(Search::nearest(Metric::L2, 4))
    };
    let (mut found, report) = build(job, &graph, &rows, &whole(&rows));
    let graph = Graph {
        algorithm: Algorithm::Ivf,
        ..graph
    };
    if job.placement() == Placement::Gpu {
        assert_eq!(report.by_scan, rows.len());
        found = build(job, &graph, &rows, &whole(&rows)).0;
    } else {
        assert_eq!(report.by_clusters, rows.len());
    }
    assert!(recall(&graph, &rows, &found) >= 0.89);
    assert!(
        found == build(job, &graph, &rows, &whole(&rows)).0,
        "the graph does not repeat"
    );
    let stopped = graph.build(
        job,
        &rows,
        &whole(&rows),
        &mut Report::default(),
        &mut |_| Err(Error::Cancelled),
    );
    assert!(matches!(stopped, Err(Error::Cancelled)));
}

/// Rows with thousands of matches are left to the exact scan.
fn clusters_under_a_wide_radius(job: &Job) {
    let place = |row: usize| {
        if row < 2600 {
            row as f64 * 1e-4
        } else {
            row as f64
        }
    };
    let values = Vec::from_iter((0..4000).flat_map(|row| [place(row), 0.0]));
    let rows = dense(&values, 2);
    let search = Search {
        radius: 1.5,
        ..Search::nearest(Metric::L2, usize::MAX)
    };
    let graph = Graph {
        recall: 0.95,
        algorithm: Algorithm::Ivf,
        ..Graph::exact(search)
    };
    let (found, report) = build(job, &graph, &rows, &whole(&rows));
    assert!(
        report.by_scan > 2000 && report.by_clusters >= 1400,
        "{report:?}"
    );
    let edges: usize = found[..2600].iter().flatten().map(Vec::len).sum();
    assert!(edges as f64 >= 0.95 * 2600.0 * 2599.0, "{edges}");
}

/// Each row's lowest connected row, by flooding.
fn flood(search: &Search, rows: &Rows<'_>, parts: &[Range<usize>]) -> Vec<u32> {
    let within = |a, b| {
        (search.metric.distance(rows.row(a), rows.row(b)).unwrap())
            .is_some_and(|distance| distance <= search.radius)
    };
    let mut lowest: Vec<_> = (0..rows.len() as u32).collect();
    for part in parts {
        let mut dry: Vec<_> = part.clone().rev().collect();
        while let Some(seed) = dry.pop() {
            let mut wet = vec![seed];
            while let Some(row) = wet.pop() {
                lowest[row] = seed as u32;
                wet.extend(
                    dry.extract_if(.., |&mut other| within(row, other) || within(other, row)),
                );
            }
        }
    }
    lowest
}

/// Tight crowds, large and small, on a line: a row's few nearest never leave its crowd.
fn components_of_crowds(job: &Job) {
    let mut rng = StdRng::seed_from_u64(5);
    for (dim, metric, radius) in [
        (2, Metric::L2, 1.1),
        (6, Metric::L2, 1.1),
        (2, Metric::SquaredL2, 1.2),
        (2, Metric::Cosine, 0.0005),
        (6, Metric::BrayCurtis, 0.03),
        (6, Metric::Kl, 0.004),
    ] {
        let (mut points, mut place) = (Vec::new(), 1.0);
        for size in [1, 30, 1200, 1, 40, 25, 3, 1100, 1150, 20, 20, 1, 1, 50, 30] {
            place += *[1.0, 1.0, 2.0].choose(&mut rng).unwrap();
            for index in 0..size {
                let mut point: Vec<f64> = (0..dim)
                    .map(|_| {
                        1.0 + if index % 7 == 0 {
                            0.0
                        } else {
                            0.01 * rng.random::<f64>()
                        }
                    })
                    .collect();
                point[0] += place;
                points.push(point);
            }
        }
        points.extend([vec![f64::NAN; dim], vec![f64::NAN; dim]]);
        points.shuffle(&mut rng);
        let values = points.concat();
        let rows = dense(&values, dim);
        let search = Search {
            radius,
            ..Search::nearest(metric, 1)
        };
        for parts in [whole(&rows), vec![0..300, 300..rows.len()]] {
            let mut report = Report::default();
            let found = components(job, &search, &rows, &parts, &mut report).unwrap();
            assert!(
                found == flood(&search, &rows, &parts),
                "{metric} in {dim} dimensions"
            );
            assert!(HashSet::<&u32>::from_iter(&found).len() > 3);
            assert_eq!(report.valid_rows(), rows.len() - 2);
        }
    }
}

/// Under `ivf`, an exact graph of any size multiplies each pair once.
fn each_pair_once(job: &Job) {
    for (seed, (name, shape)) in (0..).zip(HOSTILE) {
        let (metric, k, radius) = [
            (Metric::L2, 12, f64::INFINITY),
            (Metric::Cosine, 40, f64::INFINITY),
            (Metric::SquaredL2, 5, 9.0),
        ][seed as usize % 3];
        for search in [
            Search {
                radius,
                ..Search::nearest(metric, k)
            },
            Search::nearest(Metric::L2, 3),
        ] {
            let graph = Graph {
                algorithm: Algorithm::Ivf,
                ..Graph::exact(search)
            };
            let values = generate(seed, 3001, 9, shape);
            let rows = dense(&values, 9);
            let report = check(job, &graph, &rows, &whole(&rows), name);
            assert_eq!(report.by_scan, report.valid_rows());
        }
    }
}

fn a_small_memory_limit(job: &Job) {
    let limited = Job::new(job.placement(), job.budget().with_limit(Some(2 << 20)));
    for (dim, algorithm) in [
        (2, Algorithm::Auto),
        (600, Algorithm::Auto),
        (600, Algorithm::Ivf),
    ] {
        let values = generate(6, 600, dim, PLAIN);
        let (rows, search) = (dense(&values, dim), Search::nearest(Metric::L2, 100));
        let graph = Graph {
            algorithm,
            ..Graph::exact(search)
        };
        for job in [&limited, job] {
            check(job, &graph, &rows, &whole(&rows), "a limit");
        }
    }
}
