//! Segments against a brute force, on hostile rows and under every option.

use std::sync::Arc;

use datafusion_cuda_kernels::device::{Job, Placement};
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::index::{Algorithm, Part, Request, Segment, Source, search};
use datafusion_cuda_kernels::neighbors::{Precision, Rows, Search};
use datafusion_cuda_kernels::primitives::product::Product;
use datafusion_cuda_kernels::vectors::{Span, Vectors};
use half::f16;
use rand::prelude::*;

use super::{Indexed, Table, bitmap, dense, line, request, surface, table};
use crate::Suite;
use crate::neighbors::{HOSTILE, PLAIN, generate};

pub fn add(suite: &mut Suite) {
    suite.on_both("index::hostile_data", hostile_data);
    suite.on_both("index::every_metric", every_metric);
    suite.on_both("index::any_k_radius_and_filter", any_k_radius_and_filter);
    suite.on_both("index::invalid_vectors", invalid_vectors);
    suite.on_both("index::segments_and_ties", segments_and_ties);
    suite.on_both("index::many_threads", many_threads);
    suite.on_gpu("index::a_large_exact_batch", a_large_exact_batch);
    suite.on_gpu("index::a_small_memory_limit", a_small_memory_limit);
}

fn hostile_data(job: &Job) {
    for (seed, (name, shape)) in (0..).zip(HOSTILE) {
        for (dim, metric) in [
            (3, Metric::L2),
            (70, Metric::L2),
            (9, Metric::Dot),
            (9, Metric::Cosine),
        ] {
            let indexed = Indexed::new(
                job,
                table(generate(seed, 1500, dim, shape), dim),
                metric,
                Algorithm::Ivf,
            );
            let values = generate(seed + 50, 30, dim, shape);
            let exact = indexed.recall(
                job,
                &dense(&values, dim),
                &request(metric, 7, 1.0, Algorithm::Auto),
                None,
            );
            assert_eq!(exact.0, 1.0, "{name}, {metric}");
            let scanned = indexed.recall(
                job,
                &dense(&values, dim),
                &request(metric, 7, 0.9, Algorithm::Ivf),
                None,
            );
            assert!(scanned.0 > 0.75, "{name}, {metric}: {}", scanned.0);
        }
    }
}

/// A thread each, as most of the time goes on compiling kernels.
fn every_metric(job: &Job) {
    let one = |metric: Metric| {
        let dim = if metric == Metric::Haversine { 2 } else { 5 };
        let values = Vec::from_iter(
            generate(1, 1300, dim, PLAIN)
                .iter()
                .map(|value| (value + 1.0).max(0.0)),
        );
        let bytes = Vec::from_iter(values.iter().map(|value| (8.0 * value) as u8));
        let (source, queries): (Arc<dyn Source>, _) = match metric {
            Metric::BitHamming => (
                Arc::new(Table {
                    values: bytes[300 * dim..].to_vec(),
                    dim,
                }),
                Rows::new([Vectors::dense(&bytes[..300 * dim], dim)]),
            ),
            _ => (
                table(values[300 * dim..].to_vec(), dim),
                dense(&values[..300 * dim], dim),
            ),
        };
        let indexed = Indexed::new(job, source, metric, Algorithm::Ivf);
        assert_eq!(
            indexed
                .recall(
                    job,
                    &queries,
                    &request(metric, 5, 1.0, Algorithm::Auto),
                    None
                )
                .0,
            1.0,
            "{metric}"
        );
        let (recall, found) = indexed.recall(
            job,
            &queries,
            &request(metric, 5, 0.9, Algorithm::Ivf),
            None,
        );
        assert!(
            recall >= 0.88 && found.report.by_clusters > 0,
            "{metric}: {recall}"
        );
        if metric == Metric::Cosine {
            assert_eq!(
                indexed
                    .recall(
                        job,
                        &queries,
                        &request(Metric::L2, 5, 0.5, Algorithm::Ivf),
                        None
                    )
                    .0,
                1.0
            );
        }
    };
    std::thread::scope(|scope| {
        Metric::ALL
            .iter()
            .for_each(|&metric| drop(scope.spawn(move || one(metric))))
    });
}

fn any_k_radius_and_filter(job: &Job) {
    let mut rng = StdRng::seed_from_u64(2);
    let halves = Table {
        values: surface(3, 3000, 130)
            .into_iter()
            .map(f16::from_f64)
            .collect(),
        dim: 130,
    };
    let sources = [
        (line(6000), 2),
        (line(3), 2),
        (Arc::new(halves), 130),
        (table(vec![1.0; 4000], 2), 2),
    ];
    for (source, dim) in sources {
        for built in [Algorithm::Exact, Algorithm::Ivf] {
            let indexed = Indexed::new(job, Arc::clone(&source), Metric::L2, built);
            for seed in 0..14 {
                let count = *[1, 2, 9, 270].choose(&mut rng).unwrap();
                let ks = if count > 9 {
                    &[1, 10, 70][..]
                } else {
                    &[1, 10, 300, 2049, usize::MAX]
                };
                let search = Search {
                    radius: *[f64::INFINITY, f64::INFINITY, 4.5, 499.5]
                        .choose(&mut rng)
                        .unwrap(),
                    product: *[Product::Native, Product::Portable]
                        .choose(&mut rng)
                        .unwrap(),
                    precision: if seed == 0 {
                        Precision::Single
                    } else {
                        Precision::Auto
                    },
                    ..Search::nearest(Metric::L2, *ks.choose(&mut rng).unwrap())
                };
                let (rows, step) = (
                    indexed.segment.len(),
                    *[0, 0, 2, 100].choose(&mut rng).unwrap(),
                );
                let bits = bitmap(rows, |row| {
                    if seed == 1 {
                        row + 10 >= rows
                    } else {
                        seed != 2 && row % step.max(1) == 0
                    }
                });
                let (values, filter) = (
                    surface(seed, count, dim),
                    (step > 0 || seed < 3).then_some(&bits[..]),
                );
                for (recall, algorithm) in [(1.0, Algorithm::Auto), (0.9, Algorithm::Ivf)] {
                    let request = Request {
                        search,
                        recall,
                        algorithm,
                    };
                    let reached = indexed
                        .recall(job, &dense(&values, dim), &request, filter)
                        .0;
                    assert!(
                        reached >= 2.0 * recall - 1.0 || (count < 9 && recall < 1.0),
                        "{reached} for {request:?}"
                    );
                }
            }
        }
    }
}

fn invalid_vectors(job: &Job) {
    let mut values = generate(4, 900, 4, PLAIN);
    values
        .iter_mut()
        .step_by(37)
        .for_each(|value| *value = f64::NAN);
    values[40..48].fill(0.0);
    let spans = Vec::from_iter((0..20).map(|row| Span {
        start: 4 * row,
        len: if row == 3 { 0 } else { 4 },
    }));
    let queries = Rows::new([Vectors::ragged(&values[..], &spans)]);
    let indexed = Indexed::new(
        job,
        table(values.clone(), 4),
        Metric::Cosine,
        Algorithm::Ivf,
    );
    assert_eq!(indexed.segment.info().invalid_rows, 100);
    for algorithm in [Algorithm::Exact, Algorithm::Ivf] {
        assert!(
            indexed
                .recall(
                    job,
                    &queries,
                    &request(Metric::Cosine, 4, 0.9, algorithm),
                    None
                )
                .0
                > 0.8
        );
    }
    let parts = [Part {
        segment: &indexed.segment,
        filter: None,
    }];
    let longer = search(
        job,
        &parts,
        &dense(&[1.0; 5], 5),
        &request(Metric::Cosine, 4, 0.9, Algorithm::Ivf),
        None,
    );
    assert!(
        longer
            .unwrap_err()
            .to_string()
            .contains("one has 5 values and another has 4")
    );
    for nothing in [vec![], vec![f64::NAN; 8]] {
        let indexed = Indexed::new(job, table(nothing, 4), Metric::Cosine, Algorithm::Ivf);
        assert!(
            indexed
                .recall(
                    job,
                    &queries,
                    &request(Metric::Cosine, 4, 0.9, Algorithm::Ivf),
                    None
                )
                .1
                .rows
                .is_empty()
        );
    }
}

/// Each of three segments is the values 0 to 9, forty times over.
fn segments_and_ties(job: &Job) {
    let source = table((0..400).map(|row| f64::from(row % 10)).collect(), 1);
    let segments = [Algorithm::Ivf, Algorithm::Exact, Algorithm::Ivf]
        .map(|algorithm| Segment::build(job, Arc::clone(&source), Metric::L2, algorithm).unwrap());
    let deleted = bitmap(400, |row| row < 390);
    let parts = [0, 1, 2].map(|index| Part {
        segment: &segments[index],
        filter: (index == 2).then_some(&deleted[..]),
    });
    let values = Vec::from_iter((0..300).map(|query| f64::from(query % 9) + 0.25));
    for k in [3, 119, 125] {
        let request = request(Metric::L2, k, 1.0, Algorithm::Auto);
        let lowest = search(job, &parts, &dense(&values, 1), &request, None).unwrap();
        let highest = search(
            job,
            &parts,
            &dense(&values, 1),
            &request,
            Some(&|a, b| b.cmp(&a)),
        )
        .unwrap();
        for (query, value) in values.iter().enumerate() {
            for (found, mut rows) in [
                (&lowest, Vec::from_iter(0..1190)),
                (&highest, Vec::from_iter((0..1190).rev())),
            ] {
                rows.sort_by_key(|row| (4.0 * (f64::from(row % 10) - value).abs()) as u32);
                assert_eq!(found.rows[found.span(query)], rows[..k]);
            }
        }
    }
}

fn many_threads(job: &Job) {
    let (source, values) = (table(surface(12, 4000, 16), 16), surface(13, 300, 16));
    let built = Indexed::new(job, Arc::clone(&source), Metric::L2, Algorithm::Ivf);
    let opened = Indexed {
        segment: Segment::open(Arc::clone(&source), Metric::L2, &built.segment.arrays()).unwrap(),
        source,
    };
    let ask = |indexed: &Indexed, thread: usize| {
        let queries = if thread.is_multiple_of(8) {
            &values[..]
        } else {
            &values[16 * thread..][..16]
        };
        indexed.search(
            job,
            &dense(queries, 16),
            &request(Metric::L2, 10, 0.9, Algorithm::Ivf),
            None,
        )
    };
    let same = |thread| assert_eq!(ask(&opened, thread), ask(&built, thread));
    std::thread::scope(|scope| (0..64).for_each(|thread| drop(scope.spawn(move || same(thread)))));
}

/// Enough pairs for thresholds to come first. Some queries overflow: on the copies, or as outliers.
fn a_large_exact_batch(job: &Job) {
    let (dim, rows) = (8, 60_000);
    let (mut values, mut queries) = (
        generate(14, rows, dim, PLAIN),
        generate(15, 12_000, dim, PLAIN),
    );
    values[..4000 * dim].fill(0.5);
    queries[..dim].fill(0.5);
    queries[20 * dim] = 1e9;
    let (source, filter) = (table(values, dim), bitmap(rows, |row| row % 5 != 0));
    for (metric, algorithm, filter) in [
        (Metric::L2, Algorithm::Ivf, None),
        (Metric::Dot, Algorithm::Ivf, Some(&filter[..])),
        (Metric::L2, Algorithm::Exact, None),
    ] {
        let indexed = Indexed::new(job, Arc::clone(&source), metric, algorithm);
        assert_eq!(
            indexed
                .recall(
                    job,
                    &dense(&queries, dim),
                    &request(metric, 10, 1.0, Algorithm::Auto),
                    filter
                )
                .0,
            1.0
        );
    }
}

fn a_small_memory_limit(job: &Job) {
    let (dim, values) = (64, surface(16, 300, 64));
    let (source, queries) = (table(surface(17, 20_000, dim), dim), dense(&values, dim));
    let limited = |megabytes: usize| {
        Job::new(
            Placement::Gpu,
            job.budget().with_limit(Some(megabytes << 20)),
        )
    };
    let is_right = |job: &Job, indexed: &Indexed| {
        for (recall, algorithm) in [
            (1.0, Algorithm::Auto),
            (0.9, Algorithm::Auto),
            (0.9, Algorithm::Ivf),
        ] {
            let reached = indexed
                .recall(
                    job,
                    &queries,
                    &request(Metric::L2, 10, recall, algorithm),
                    None,
                )
                .0;
            assert!(reached >= recall - (1.0 - recall) / 5.0, "{reached}");
        }
    };
    // The rows are five times this limit.
    let streamed = Indexed::new(
        &limited(2),
        Arc::clone(&source),
        Metric::L2,
        Algorithm::Auto,
    );
    is_right(&limited(2), &streamed);
    assert_eq!(streamed.segment.info().device_bytes, 0);

    // Two fit at a time, and the one that was used longest ago gives way.
    let roomy = limited(40);
    let is_resident = |indexed: &Indexed| indexed.segment.info().device_bytes > 0;
    let [first, second] =
        [(); 2].map(|()| Indexed::new(job, Arc::clone(&source), Metric::L2, Algorithm::Auto));
    is_right(&roomy, &first);
    assert!(is_resident(&first) && is_resident(&second));
    is_right(&roomy, &streamed);
    assert_eq!(
        [&first, &second, &streamed].map(is_resident),
        [true, false, true]
    );
    drop(roomy.stream().unwrap().alloc::<u8>(39 << 20).unwrap());
    assert_eq!(job.budget().used(), 0);
    is_right(&roomy, &second);
}
