//! Segments against a double-precision brute force.

use std::sync::Arc;

use datafusion_cuda_kernels::Error;
use datafusion_cuda_kernels::device::{Job, Placement};
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::index::{
    Algorithm, Arrays, Found, Part, Request, Segment, Source, search,
};
use datafusion_cuda_kernels::neighbors::{Match, Precision, Rows, Search};
use datafusion_cuda_kernels::primitives::product::Product;
use datafusion_cuda_kernels::vectors::{Span, Vectors};
use half::f16;
use rand::prelude::*;
use rayon::prelude::*;

use crate::Suite;
use crate::neighbors::{HOSTILE, PLAIN, generate};

pub fn add(suite: &mut Suite) {
    suite.on_both("index::hostile_data", hostile_data);
    suite.on_both("index::every_metric", every_metric);
    suite.on_both("index::any_k_radius_and_filter", any_k_radius_and_filter);
    suite.on_both("index::invalid_vectors", invalid_vectors);
    suite.on_both("index::segments_and_ties", segments_and_ties);
    suite.on_both("index::recall_is_met", recall_is_met);
    suite.on_both("index::recall_under_filters", recall_under_filters);
    suite.on_both("index::arrays_reopen", arrays_reopen);
    suite.on_cpu("index::altered_arrays", altered_arrays);
    suite.on_both("index::many_threads", many_threads);
    suite.on_gpu("index::a_large_exact_batch", a_large_exact_batch);
    suite.on_gpu("index::a_small_memory_limit", a_small_memory_limit);
}

pub struct Table<T> {
    pub values: Vec<T>,
    pub dim: usize,
}

impl<T: Send + Sync> Source for Table<T>
where
    for<'a> &'a [T]: Into<datafusion_cuda_kernels::vectors::Values<'a>>,
{
    fn vectors(&self) -> Vec<Vectors<'_>> {
        let parts = self.values.chunks(1000 * self.dim);
        parts.map(|part| Vectors::dense(part, self.dim)).collect()
    }
}

/// A segment beside its rows.
pub struct Indexed {
    pub source: Arc<dyn Source>,
    pub segment: Segment,
}

pub fn table(values: Vec<f64>, dim: usize) -> Arc<dyn Source> {
    Arc::new(Table { values, dim })
}

pub fn dense(values: &[f64], dim: usize) -> Rows<'_> {
    Rows::new([Vectors::dense(values, dim)])
}

pub fn line(rows: usize) -> Arc<dyn Source> {
    table((0..rows).flat_map(|row| [row as f64, 0.0]).collect(), 2)
}

/// Points on a curved surface of 6 dimensions.
pub fn surface(seed: u64, rows: usize, dim: usize) -> Vec<f64> {
    let lift = generate(99, dim, 6, PLAIN);
    let value = |point: &[f64], axis: &[f64]| {
        (0.4 * point.iter().zip(axis).map(|(a, b)| a * b).sum::<f64>() + axis[0]).cos()
    };
    let points = generate(seed, rows, 6, PLAIN);
    points
        .chunks(6)
        .flat_map(|point| lift.chunks(6).map(move |axis| value(point, axis)))
        .collect()
}

pub fn bitmap(rows: usize, passes: impl Fn(usize) -> bool) -> Vec<u8> {
    let mut bits = vec![0; rows.div_ceil(8)];
    (0..rows)
        .filter(|&row| passes(row))
        .for_each(|row| bits[row / 8] |= 1 << (row % 8));
    bits
}

pub fn request(metric: Metric, k: usize, recall: f64, algorithm: Algorithm) -> Request {
    Request {
        search: Search::nearest(metric, k),
        recall,
        algorithm,
    }
}

impl Indexed {
    pub fn new(job: &Job, source: Arc<dyn Source>, metric: Metric, algorithm: Algorithm) -> Self {
        Self {
            segment: Segment::build(job, Arc::clone(&source), metric, algorithm).unwrap(),
            source,
        }
    }

    pub fn search(
        &self,
        job: &Job,
        queries: &Rows<'_>,
        request: &Request,
        filter: Option<&[u8]>,
    ) -> Found {
        search(
            job,
            &[Part {
                segment: &self.segment,
                filter,
            }],
            queries,
            request,
            None,
        )
        .unwrap()
    }

    /// Checks all that holds at any recall, on up to 600 queries, and returns the true neighbours that were found and all of them.
    fn count(
        &self,
        found: &Found,
        queries: &Rows<'_>,
        search: &Search,
        filter: Option<&[u8]>,
    ) -> [usize; 2] {
        let (rows, metric) = (Rows::new(self.source.vectors()), search.metric);
        let passes = |&row: &usize| filter.is_none_or(|bits| bits[row / 8] >> (row % 8) & 1 == 1);
        let floor = match metric {
            Metric::L2 | Metric::SquaredL2 => 0.0,
            Metric::Hellinger | Metric::JensenShannon => 1e-7,
            _ => 1e-12,
        };
        let is_close =
            |a: f64, b: f64| a == b || (a - b).abs() <= 1e-11 * a.abs().max(b.abs()) + floor;
        let one = |query: usize| {
            let distance = |row| metric.distance(queries.row(query), rows.row(row)).unwrap();
            let mut all = Vec::from_iter(
                (0..rows.len())
                    .filter(passes)
                    .filter_map(distance)
                    .filter(|&distance| distance <= search.radius),
            );
            if all.len() > search.k {
                all.select_nth_unstable_by(search.k, f64::total_cmp);
                all.truncate(search.k);
            }
            let matches = Vec::from_iter(found.matches(query));
            assert_eq!(
                found.valid_queries[query],
                metric.is_valid(queries.row(query))
            );
            assert!(
                matches.len() == all.len() || search.radius.is_finite(),
                "{} matches of {} for {search:?}",
                matches.len(),
                all.len()
            );
            assert!(matches.is_sorted_by(|a, b| (a.distance, a.row) < (b.distance, b.row)));
            let is_true = |found: &Match| {
                passes(&found.row)
                    && found.distance <= search.radius
                    && is_close(found.distance, distance(found.row).unwrap())
            };
            assert!(matches.iter().all(is_true), "{search:?}: {matches:?}");
            let kth = all.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            [
                matches
                    .iter()
                    .filter(|found| found.distance <= kth || is_close(found.distance, kth))
                    .count(),
                all.len(),
            ]
        };
        assert_eq!(found.len(), queries.len());
        let checked = (0..queries.len())
            .into_par_iter()
            .step_by(queries.len().div_ceil(600));
        checked
            .map(one)
            .reduce(|| [0, 0], |a, b| [a[0] + b[0], a[1] + b[1]])
    }

    pub fn recall(
        &self,
        job: &Job,
        queries: &Rows<'_>,
        request: &Request,
        filter: Option<&[u8]>,
    ) -> (f64, Found) {
        let found = self.search(job, queries, request, filter);
        let [hits, total] = self.count(&found, queries, &request.search, filter);
        (
            if total == 0 {
                1.0
            } else {
                hits as f64 / total as f64
            },
            found,
        )
    }

    /// The recall of queries that are asked a few at a time.
    pub fn recall_of_few(
        &self,
        job: &Job,
        values: &[f64],
        request: &Request,
        filter: Option<&[u8]>,
    ) -> f64 {
        let dim = self.segment.info().dim.unwrap();
        let recalls = values
            .chunks(20 * dim)
            .map(|few| self.recall(job, &dense(few, dim), request, filter).0);
        recalls.sum::<f64>() / (values.len() / dim / 20) as f64
    }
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

fn recall_is_met(job: &Job) {
    let (dim, plain) = (24, surface(5, 12_000, 24));
    let unequal = Vec::from_iter(
        (plain.iter().enumerate())
            .map(|(index, value)| value * 1.1f64.powi((index / dim % 50) as i32)),
    );
    let (alike, unlike) = (surface(6, 600, dim), generate(7, 600, dim, PLAIN));
    for (values, metric, k, wanted) in [
        (&plain, Metric::L2, 10, 0.95),
        (&plain, Metric::Cosine, 100, 0.9),
        (&unequal, Metric::Dot, 10, 0.99),
    ] {
        let indexed = Indexed::new(job, table(values.clone(), dim), metric, Algorithm::Auto);
        let request = request(metric, k, wanted, Algorithm::Ivf);
        let few = indexed.recall_of_few(job, &alike, &request, None);
        assert!((wanted - 0.01..1.0).contains(&few), "{metric}: {few}");
        for queries in [&alike, &unlike] {
            let (reached, found) = indexed.recall(job, &dense(queries, dim), &request, None);
            let estimate = found.report.estimated_recall();
            assert!(
                reached >= wanted - 0.01 && reached < 1.0 && (reached - estimate).abs() < 0.025,
                "{metric}: {reached}, estimated at {estimate}"
            );
            assert_eq!(
                found,
                indexed.search(job, &dense(queries, dim), &request, None)
            );
        }
    }
}

fn recall_under_filters(job: &Job) {
    let (dim, rows) = (24, 12_000);
    let values = surface(8, rows, dim);
    let indexed = Indexed::new(job, table(values.clone(), dim), Metric::L2, Algorithm::Auto);
    // The queries lie where the first value is high.
    let queries = Vec::from_iter(
        surface(9, 4000, dim)
            .chunks(dim)
            .filter(|query| query[0] > 0.9)
            .take(400)
            .flatten()
            .copied(),
    );
    let filters = [
        bitmap(rows, |row| row % 2 == 0),
        bitmap(rows, |row| row % 100 == 0),
        bitmap(rows, |row| row % 97 != 0),
        bitmap(rows, |row| values[row * dim] < 0.5),
    ];
    for (number, filter) in filters.iter().enumerate() {
        let request = request(Metric::L2, 10, 0.95, Algorithm::Ivf);
        let all = indexed
            .recall(job, &dense(&queries, dim), &request, Some(filter))
            .0;
        let few = indexed.recall_of_few(job, &queries, &request, Some(filter));
        assert!(
            all >= 0.94 && few >= 0.94,
            "filter {number}: {all} and {few}"
        );
    }
}

/// 64 rows in two clumps, with the arrays that the first release wrote for them.
pub fn stored_sample() -> (Arc<dyn Source>, Arrays) {
    let values = (0..64)
        .map(|row| f64::from(row % 32 + row / 32 * 100))
        .collect();
    let homes = Vec::from_iter((0..64u32).map(|row| row / 32));
    let arrays: [(&str, &[u8]); 6] = [
        ("header", bytemuck::cast_slice(&[1u64, 16])),
        ("frame", bytemuck::cast_slice(&[0.5f64, 65.5])),
        ("centres", &[0x40, 0xce, 0x40, 0x4e]),
        ("biases", bytemuck::cast_slice(&[-312.5f32, -312.5])),
        ("homes", bytemuck::cast_slice(&homes)),
        ("recall", bytemuck::cast_slice(&[1f32; 4])),
    ];
    (
        table(values, 1),
        arrays
            .map(|(name, bytes)| (name.into(), bytes.to_vec()))
            .into(),
    )
}

fn arrays_reopen(job: &Job) {
    let (source, arrays) = stored_sample();
    let stored = Indexed {
        segment: Segment::open(Arc::clone(&source), Metric::L2, &arrays).unwrap(),
        source,
    };
    let found = stored.search(
        job,
        &dense(&[65.0, 66.0], 1),
        &request(Metric::L2, 2, 0.9, Algorithm::Ivf),
        None,
    );
    // Each query sees only its own clump.
    assert_eq!(
        (found.rows, found.distances),
        (vec![31, 30, 32, 33], vec![34.0, 35.0, 34.0, 35.0])
    );

    let (source, values) = (table(surface(10, 3000, 12), 12), surface(11, 40, 12));
    let built = Indexed::new(job, Arc::clone(&source), Metric::Cosine, Algorithm::Ivf);
    let arrays = built.segment.arrays();
    assert!(
        arrays
            == Indexed::new(job, Arc::clone(&source), Metric::Cosine, Algorithm::Ivf)
                .segment
                .arrays()
    );
    let opened = Indexed {
        segment: Segment::open(Arc::clone(&source), Metric::Cosine, &arrays).unwrap(),
        source,
    };
    let request = request(Metric::Cosine, 10, 0.8, Algorithm::Ivf);
    let expected = built.search(job, &dense(&values, 12), &request, None);
    for job in [job, &Job::on(Placement::Cpu)] {
        assert_eq!(
            opened.search(job, &dense(&values, 12), &request, None).rows,
            expected.rows
        );
    }
}

/// Arrays are refused, or else still give true matches.
fn altered_arrays(job: &Job) {
    let (source, arrays) = stored_sample();
    let mut refusals = 0;
    for (name, bytes) in &arrays {
        let flip = |at: usize, bits: u8| {
            Vec::from_iter(
                (bytes.iter().enumerate())
                    .map(|(index, byte)| if index == at { byte ^ bits } else { *byte }),
            )
        };
        let flipped =
            (0..bytes.len().min(16)).flat_map(|at| [1, 0x40, 0xff].map(|bits| flip(at, bits)));
        for altered in flipped.chain((0..bytes.len()).map(|len| bytes[..len].to_vec())) {
            let mut arrays = arrays.clone();
            arrays.insert(name.clone(), altered);
            match Segment::open(Arc::clone(&source), Metric::L2, &arrays) {
                Err(Error::Invalid(_)) => refusals += 1,
                opened => {
                    let indexed = Indexed {
                        segment: opened.unwrap(),
                        source: Arc::clone(&source),
                    };
                    indexed.recall(
                        job,
                        &dense(&[3.2], 1),
                        &request(Metric::L2, 3, 0.9, Algorithm::Ivf),
                        None,
                    );
                    assert_eq!(
                        indexed
                            .recall(
                                job,
                                &dense(&[3.2], 1),
                                &request(Metric::L2, 3, 1.0, Algorithm::Exact),
                                None
                            )
                            .0,
                        1.0
                    );
                }
            }
        }
    }
    assert!(refusals > 300);
    let mut newer = arrays.clone();
    newer.get_mut("header").unwrap()[0] = 2;
    assert!(
        Segment::open(source, Metric::L2, &newer)
            .err()
            .unwrap()
            .to_string()
            .contains("version 2")
    );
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
