//! The exact search against a double-precision brute force, on data made to defeat rounding.

use std::ops::Range;

use datafusion_cuda_kernels::device::{Job, Placement, Stats};
use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::neighbors::{Group, Match, Precision, Rows, Search, Searcher};
use datafusion_cuda_kernels::primitives::product::Product;
use datafusion_cuda_kernels::vectors::{Span, Vectors};
use half::f16;
use rand::prelude::*;
use rand_distr::StandardNormal;
use rayon::prelude::*;

use crate::Suite;

pub fn add(suite: &mut Suite) {
    suite.on_both("neighbors::hostile_data", hostile_data);
    suite.on_both("neighbors::every_metric", every_metric);
    suite.on_both("neighbors::element_types", element_types);
    suite.on_both("neighbors::any_k_and_dimension", any_k_and_dimension);
    suite.on_both("neighbors::a_radius_is_inclusive", a_radius_is_inclusive);
    suite.on_both("neighbors::ties_follow_the_order", ties_follow_the_order);
    suite.on_both(
        "neighbors::invalid_rows_are_skipped",
        invalid_rows_are_skipped,
    );
    suite.on_both(
        "neighbors::small_groups_are_one_job",
        small_groups_are_one_job,
    );
    suite.on_both(
        "neighbors::a_crowded_batch_is_split",
        a_crowded_batch_is_split,
    );
    suite.on_gpu(
        "neighbors::a_base_larger_than_the_limit",
        a_base_larger_than_the_limit,
    );
    suite.on_gpu(
        "neighbors::a_base_is_scanned_as_it_arrives",
        a_base_is_scanned_as_it_arrives,
    );
    suite.on_gpu(
        "neighbors::a_base_stays_on_the_device",
        a_base_stays_on_the_device,
    );
    suite.on_gpu(
        "neighbors::huge::more_than_2_31_elements",
        more_than_2_31_elements,
    );
}

/// Gives the value at `k` of a row, from a standard normal value.
pub type Shape = fn(row: usize, k: usize, normal: f64) -> f64;

pub const PLAIN: Shape = |_, _, x| x;
pub const HOSTILE: [(&str, Shape); 12] = [
    ("plain", PLAIN),
    ("offset", |_, _, x| 1e9 + x),
    ("huge", |_, _, x| 1e120 * x),
    ("tiny", |_, _, x| 1e-120 * x),
    ("rows of mixed scales", |row, _, x| {
        x * 10f64.powi(row as i32 % 17 - 8)
    }),
    ("columns of mixed scales", |_, k, x| {
        x * 10f64.powi(k as i32 % 13 - 6)
    }),
    ("far clusters", |row, _, x| (row % 2) as f64 * 1e6 + x),
    ("clusters beyond single precision", |row, _, x| {
        (row % 3) as f64 * 1e12 + x
    }),
    (
        "outliers",
        |row, _, x| if row % 41 == 7 { 1e60 * x } else { x },
    ),
    ("mostly copies", |row, k, x| {
        if row % 4 == 0 { x } else { k as f64 + 1.0 }
    }),
    ("a coarse grid", |_, _, x| (x / 2.0).round()),
    ("sorted", |row, _, x| x - row as f64),
];

pub fn generate(seed: u64, rows: usize, dim: usize, shape: Shape) -> Vec<f64> {
    let mut rng = StdRng::seed_from_u64(seed);
    (0..rows * dim)
        .map(|index| shape(index / dim, index % dim, rng.sample(StandardNormal)))
        .collect()
}

fn narrow(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

fn line(rows: usize) -> Vec<f32> {
    (0..rows).flat_map(|row| [row as f32, 0.0]).collect()
}

fn dense(values: &[f32], dim: usize) -> Rows<'_> {
    Rows::new([Vectors::dense(values, dim)])
}

/// The search with each way of finding candidates that the job's device has.
fn variants(job: &Job, search: Search) -> Vec<Search> {
    let with = |precision, product| Search {
        precision,
        product,
        ..search
    };
    let mut variants = vec![search, with(Precision::Single, Product::Native)];
    if job.placement() == Placement::Gpu && search.is_product() {
        variants.extend(
            [Product::Native, Product::Portable].map(|product| with(Precision::Half, product)),
        );
    }
    variants
}

fn search_all(job: &Job, search: Search, base: &Rows<'_>, queries: &Rows<'_>) -> Vec<Vec<Match>> {
    Searcher::new(job, base.clone(), search)
        .unwrap()
        .search_all(queries)
        .unwrap()
}

fn rows_of(matches: &[Match]) -> Vec<usize> {
    matches.iter().map(|found| found.row).collect()
}

fn check(job: &Job, name: &str, search: Search, base: &Rows<'_>, queries: &Rows<'_>) {
    let variants = variants(job, search);
    let answers: Vec<_> = variants
        .iter()
        .map(|&search| search_all(job, search, base, queries))
        .collect();
    (0..queries.len()).into_par_iter().for_each(|query| {
        let oracle = Oracle::new(&search, base, 0..base.len(), queries, query);
        for (search, answer) in variants.iter().zip(&answers) {
            assert!(
                oracle.accepts(&answer[query]),
                "{name}, {search:?}, query {query}: {:?}",
                answer[query]
            );
        }
    });
}

/// Every distance of one query, sorted.
struct Oracle<'a> {
    search: &'a Search,
    base: &'a Rows<'a>,
    sorted: Vec<Match>,
    /// The size of the terms that the metric's formula subtracts.
    noise: f64,
}

impl<'a> Oracle<'a> {
    fn new(
        search: &'a Search,
        base: &'a Rows<'a>,
        rows: Range<usize>,
        queries: &Rows<'_>,
        query: usize,
    ) -> Self {
        let measure = |row| {
            let distance = search
                .metric
                .distance(queries.row(query), base.row(row))
                .unwrap()?;
            (distance <= search.radius).then_some(Match { distance, row })
        };
        let mut sorted: Vec<_> = rows.filter_map(measure).collect();
        sorted.sort_by(|a, b| a.distance.partial_cmp(&b.distance).unwrap());
        let is_relative = matches!(
            search.metric,
            Metric::L2 | Metric::SquaredL2 | Metric::L1 | Metric::Dot
        );
        let noise = if is_relative { 0.0 } else { 1.0 };
        Self {
            search,
            base,
            sorted,
            noise,
        }
    }

    /// Distances that agree to 1e-12 may change places, but equal vectors may not.
    fn accepts(&self, matches: &[Match]) -> bool {
        let close = |a: f64, b: f64| a == b || (a - b).abs() <= 1e-12 * a.abs().max(self.noise);
        let right = |(found, expected): (&Match, &Match)| {
            let is_tied = || {
                let own = self.sorted.iter().find(|other| other.row == found.row);
                own.is_some_and(|own| close(own.distance, expected.distance))
            };
            close(found.distance, expected.distance) && (found.row == expected.row || is_tied())
        };
        let skips_a_copy = || {
            let rows = rows_of(matches);
            let mut omitted = self.sorted[..matches.len()]
                .iter()
                .filter(|expected| !rows.contains(&expected.row));
            omitted.any(|first| {
                rows.iter()
                    .any(|&row| row > first.row && self.base.row(row) == self.base.row(first.row))
            })
        };
        matches.len() == self.sorted.len().min(self.search.k)
            && matches.is_sorted_by(|a, b| (a.distance, a.row) < (b.distance, b.row))
            && (rows_of(matches) == rows_of(&self.sorted[..matches.len()]) || !skips_a_copy())
            && matches.iter().zip(&self.sorted).all(right)
    }
}

fn hostile_data(job: &Job) {
    for (seed, (name, shape)) in (0..).zip(HOSTILE) {
        let dim = [24, 3, 70][seed as usize % 3];
        let values = generate(seed, 4100, dim, shape);
        // The queries overlap the base, so half of them have a copy in it.
        let [base, queries] = [&values[..4050 * dim], &values[4000 * dim..]]
            .map(|values| Rows::new([Vectors::dense(values, dim)]));
        let metrics = [
            Metric::L2,
            Metric::SquaredL2,
            Metric::Cosine,
            Metric::Correlation,
            Metric::Dot,
            Metric::L1,
        ];
        metrics
            .into_par_iter()
            .for_each(|metric| check(job, name, Search::nearest(metric, 7), &base, &queries));
    }
}

fn every_metric(job: &Job) {
    Metric::ALL.par_iter().for_each(|&metric| {
        let dim = if metric == Metric::Haversine { 2 } else { 20 };
        let values = narrow(&generate(1, 1540, dim, |_, _, x| (x + 0.8).max(0.0)));
        let bytes: Vec<u8> = values.iter().map(|value| (value * 50.0) as u8).collect();
        let vectors = match metric {
            Metric::BitHamming => Vectors::dense(&bytes[..], dim),
            _ => Vectors::dense(&values[..], dim),
        };
        let [base, queries] = [0..1520, 1500..1540].map(|rows| Rows::new([vectors.slice(rows)]));
        check(job, "weights", Search::nearest(metric, 5), &base, &queries);
    });
}

fn element_types(job: &Job) {
    let wide = generate(2, 1000, 33, |_, _, x| 30.0 * x);
    let halves: Vec<_> = wide.iter().map(|&value| f16::from_f64(value)).collect();
    let bytes: Vec<_> = wide.iter().map(|&value| value as i8).collect();
    let longs: Vec<_> = wide.iter().map(|&value| (value * 1e15) as i64).collect();
    let types = [
        Vectors::dense(&halves[..], 33),
        Vectors::dense(&bytes[..], 33),
        Vectors::dense(&longs[..], 33),
    ];
    for (base, queries) in [
        (types[0], types[1]),
        (types[1], types[0]),
        (types[2], types[2]),
    ] {
        let (base, queries) = (Rows::new([base]), Rows::new([queries.slice(0..20)]));
        check(
            job,
            "types",
            Search::nearest(Metric::L2, 3),
            &base,
            &queries,
        );
    }
}

fn any_k_and_dimension(job: &Job) {
    let (base, queries) = (line(50_000), [0.0, 0.0, 25_000.25, 3.0]);
    for k in [1, 1000, 2049, 40_000, usize::MAX] {
        check(
            job,
            "a line",
            Search::nearest(Metric::L2, k),
            &dense(&base, 2),
            &dense(&queries, 2),
        );
    }
    for (rows, queries, dim) in [
        (1, 1, 1),
        (700, 300, 1),
        (257, 129, 64),
        (300, 9, 4097),
        (3, 2, 140_000),
    ] {
        let [base, queries] =
            [(3, rows), (4, queries)].map(|(seed, rows)| narrow(&generate(seed, rows, dim, PLAIN)));
        check(
            job,
            "sizes",
            Search::nearest(Metric::L2, 10),
            &dense(&base, dim),
            &dense(&queries, dim),
        );
    }
}

fn a_radius_is_inclusive(job: &Job) {
    let (base, queries) = (line(30_000), line(12));
    let limits = [
        (0.0, usize::MAX),
        (499.0, usize::MAX),
        (9_000.0, usize::MAX),
        (3.0, 5),
        (-1.0, 5),
    ];
    for (metric, (radius, k)) in [Metric::L2, Metric::L1]
        .into_iter()
        .flat_map(|metric| limits.map(|limit| (metric, limit)))
    {
        let search = Search {
            radius,
            ..Search::nearest(metric, k)
        };
        check(job, "a line", search, &dense(&base, 2), &dense(&queries, 2));
    }
    let values = narrow(&generate(5, 3000, 16, |_, _, x| x + 1.0));
    for (metric, radius) in [
        (Metric::Cosine, 0.2),
        (Metric::SquaredL2, 14.0),
        (Metric::Dot, -30.0),
    ] {
        let search = Search {
            radius,
            ..Search::nearest(metric, usize::MAX)
        };
        check(
            job,
            "a cloud",
            search,
            &dense(&values, 16),
            &dense(&values[..40 * 16], 16),
        );
    }
}

fn ties_follow_the_order(job: &Job) {
    // Rows 2i and 2i + 1 lie on either side of the query, in batches of 999 rows.
    let values: Vec<f32> = (0..6000)
        .map(|row| (row / 2 / 1500 + 1) as f32 * [1.0, -1.0][row % 2])
        .collect();
    let order: Vec<u32> = (0..6000).rev().collect();
    let base =
        Rows::new(values.chunks(999).map(|values| Vectors::dense(values, 1))).ordered(&order);
    for search in variants(job, Search::nearest(Metric::L2, 4)) {
        assert_eq!(
            rows_of(&search_all(job, search, &base, &dense(&[0.0], 1))[0]),
            [3000, 3001, 3002, 3003]
        );
    }
}

fn invalid_rows_are_skipped(job: &Job) {
    let values = [
        0.0,
        0.0,
        1.0,
        0.0,
        f32::NAN,
        1.0,
        0.0,
        1.0,
        f32::INFINITY,
        0.0,
        1.0,
        2.0,
        3.0,
    ];
    let spans = [
        (0, 2),
        (2, 2),
        (4, 2),
        (0, 0),
        (6, 2),
        (8, 2),
        (3, 3),
        (10, 3),
    ]
    .map(|(start, len)| Span { start, len });
    let rows = |count| Rows::new([Vectors::ragged(&values[..], &spans[..count])]);
    let valid = [false, true, false, false, true, false, false];
    for search in variants(job, Search::nearest(Metric::Cosine, 3)) {
        let mut searcher = Searcher::new(job, rows(7), search).unwrap();
        let found = searcher
            .search(
                &rows(7),
                &[Group {
                    queries: 0..7,
                    rows: 0..7,
                }],
                0,
            )
            .unwrap();
        assert_eq!(found.valid_queries, valid);
        assert_eq!(found.invalid_rows, [0, 2, 3, 5, 6]);
        let matches: Vec<_> = found
            .matches
            .iter()
            .map(|matches| rows_of(matches))
            .collect();
        assert_eq!(
            matches,
            [
                vec![],
                vec![1, 4],
                vec![],
                vec![],
                vec![4, 1],
                vec![],
                vec![]
            ]
        );
        for (base, queries) in [(rows(8), rows(7)), (rows(7), rows(8))] {
            let error = Searcher::new(job, base, search)
                .unwrap()
                .search_all(&queries)
                .unwrap_err();
            assert!(
                error
                    .to_string()
                    .contains("one has 3 values and another has 2"),
                "{error}"
            );
        }
        assert_eq!(search_all(job, search, &rows(1), &rows(2)), [[], []]);
    }
}

fn small_groups_are_one_job(job: &Job) {
    const GROUPS: usize = 100_000;
    let [base, queries] = [(6, 5 * GROUPS), (7, 2 * GROUPS)]
        .map(|(seed, rows)| narrow(&generate(seed, rows, 4, PLAIN)));
    let (base, queries) = (dense(&base, 4), dense(&queries, 4));
    let group = |index| Group {
        queries: 2 * index..2 * index + 2,
        rows: 5 * index..5 * index + index % 6,
    };
    let groups: Vec<_> = (0..GROUPS).map(group).collect();
    let search = Search::nearest(Metric::L2, 3);
    let mut searcher = Searcher::new(job, base.clone(), search).unwrap();
    let matches = searcher.search(&queries, &groups, 0).unwrap().matches;
    assert!(job.stats().launches <= 6);
    for (query, matches) in matches.iter().enumerate() {
        assert!(
            Oracle::new(
                &search,
                &base,
                groups[query / 2].rows.clone(),
                &queries,
                query
            )
            .accepts(matches)
        );
    }
    assert_eq!(matches.len(), queries.len());
}

fn a_crowded_batch_is_split(job: &Job) {
    let values = vec![1.0; 6000];
    let search = Search {
        radius: 0.0,
        ..Search::nearest(Metric::L1, usize::MAX)
    };
    let mut searcher = Searcher::new(job, dense(&values, 1), search).unwrap();
    let found = searcher
        .search(
            &dense(&values, 1),
            &[Group {
                queries: 0..6000,
                rows: 0..6000,
            }],
            0,
        )
        .unwrap();
    assert!(!found.queries.is_empty() && found.queries.len() < 6000);
    assert!(
        found
            .matches
            .iter()
            .all(|matches| rows_of(matches).into_iter().eq(0..6000))
    );
}

fn a_base_larger_than_the_limit(job: &Job) {
    let values = narrow(&generate(8, 65_536, 64, PLAIN));
    let capped = Job::new(
        Placement::Gpu,
        job.budget().with_limit(Some(size_of_val(&values[..]) / 4)),
    );
    for metric in [Metric::L2, Metric::Dot] {
        check(
            &capped,
            "capped",
            Search::nearest(metric, 10),
            &dense(&values, 64),
            &dense(&values[..150 * 64], 64),
        );
    }
    search_all(
        job,
        Search::nearest(Metric::L2, 1),
        &dense(&[0.0], 1),
        &dense(&[0.0], 1),
    );
}

/// The base is large enough to be sent in pieces, and sorted, so each is nearer than the one before.
fn a_base_is_scanned_as_it_arrives(job: &Job) {
    const DIM: usize = 256;
    let value = |index: usize| match (index / DIM, index % DIM) {
        (row, 0) if row % 50_000 == 49_999 => f32::NAN,
        (row, k) => ((row * k % 1009) as f32).sin() + (row / 1000) as f32,
    };
    let values: Vec<_> = (0..150_001 * DIM).into_par_iter().map(value).collect();
    let (base, queries) = (dense(&values, DIM), dense(&values[149_990 * DIM..], DIM));
    for (metric, k) in [(Metric::L2, 10), (Metric::Dot, 300)] {
        check(job, "pieces", Search::nearest(metric, k), &base, &queries);
    }
    let search = Search {
        precision: Precision::Half,
        ..Search::nearest(Metric::L2, 5)
    };
    let groups = [(0..4, 0..100_003), (4..11, 100_003..150_001)]
        .map(|(queries, rows)| Group { queries, rows });
    let mut searcher = Searcher::new(job, base.clone(), search).unwrap();
    let found = searcher.search(&queries, &groups, 0).unwrap();
    assert_eq!(found.invalid_rows, [49_999, 99_999, 149_999]);
    for group in groups {
        for query in group.queries {
            assert!(
                Oracle::new(&search, &base, group.rows.clone(), &queries, query)
                    .accepts(&found.matches[query])
            );
        }
    }
}

fn a_base_stays_on_the_device(job: &Job) {
    let values = narrow(&generate(9, 100_000, 32, PLAIN));
    let (base, queries) = (dense(&values, 32), dense(&values[..200 * 32], 32));
    let search = Search::nearest(Metric::L2, 10);
    let mut searcher = Searcher::new(job, base.clone(), search).unwrap();
    for _ in 0..3 {
        for (query, matches) in searcher
            .search_all(&queries)
            .unwrap()
            .iter()
            .enumerate()
            .step_by(20)
        {
            assert!(Oracle::new(&search, &base, 0..base.len(), &queries, query).accepts(matches));
        }
    }
    let Stats {
        bytes_to_device,
        bytes_from_device,
        ..
    } = job.stats();
    assert!(
        bytes_to_device < 14_000_000 && bytes_from_device < 300_000,
        "{:?}",
        job.stats()
    );
}

/// The second search has the whole base as one operand.
fn more_than_2_31_elements(job: &Job) {
    const DIM: usize = 1024;
    let mut rng = StdRng::seed_from_u64(10);
    let [block, last] =
        [65_536, 64].map(|rows| (0..rows * DIM).map(|_| rng.random()).collect::<Vec<u8>>());
    let [block, last] = [&block, &last].map(|values| Vectors::dense(&values[..], DIM));
    let base = Rows::new([block; 65].into_iter().chain([last]));
    let mut searcher = Searcher::new(job, base, Search::nearest(Metric::L2, 1)).unwrap();
    for _ in 0..2 {
        let matches = searcher
            .search_all(&Rows::new([last, block.slice(0..64)]))
            .unwrap()
            .concat();
        assert!(
            rows_of(&matches)
                .into_iter()
                .eq((65 << 16..(65 << 16) + 64).chain(0..64))
        );
    }
}
