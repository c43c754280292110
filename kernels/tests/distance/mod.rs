//! Pairs and matrices under every metric, against textbook formulas.

mod data;
mod oracle;

use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::distance::gpu::{DeviceRows, Method, Operand};
use datafusion_cuda_kernels::distance::{Metric, Order, Pairs, Pairwise, centre};
use datafusion_cuda_kernels::primitives::product::Product;
use datafusion_cuda_kernels::vectors::{Element, Matrix, Span, Values, Vectors};
use rand::prelude::*;
use rayon::prelude::*;

use crate::Suite;
use data::hostile;

pub fn add(suite: &mut Suite) {
    suite.on_both("distance::pairs_match_the_formulas", pairs);
    suite.on_both("distance::pairs_survive_extreme_scales", extreme_scales);
    suite.on_both("distance::a_batch_of_long_rows", long_rows);
    suite.on_both("distance::pairs_of_mixed_lengths", mixed_lengths);
    suite.on_both("distance::matrices_match_the_formulas", matrices);
    suite.on_both("distance::matrices_of_several_tiles", several_tiles);
    suite.on_both("distance::products_that_round_one_way", biased_products);
    suite.on_gpu("distance::portable_tensor_cores", portable_product);
    suite.on_gpu("distance::base_larger_than_the_memory_limit", small_memory);
    suite.on_gpu("distance::more_cells_than_an_i32_counts", many_cells);
}

/// Every metric, and Minkowski's at an order for each of its paths.
fn metrics() -> Vec<Metric> {
    let orders = [0.3, 1.0, 2.5, 4.0, 7.0, 60.0, f64::INFINITY];
    let minkowski = orders.map(|p| Metric::Minkowski(Order::new(p).unwrap()));
    [Metric::ALL, &minkowski].concat()
}

/// Runs `test` for each metric, with those of `shapes` (a length and an element type) that it takes.
fn for_each(shapes: &[(usize, Element)], test: impl Fn(Metric, usize, Element) + Sync) {
    let cases: Vec<_> = metrics()
        .into_iter()
        .flat_map(|metric| shapes.iter().map(move |&shape| (metric, shape)))
        .collect();
    cases
        .into_par_iter()
        .for_each(|(metric, (dim, element))| match metric {
            Metric::Haversine => test(metric, 2, element),
            Metric::BitHamming => test(metric, dim, Element::U8),
            _ => test(metric, dim, element),
        });
}

/// Checks a distance to `relative`, or to `absolute` times the scale of the vectors.
fn check(
    metric: Metric,
    [a, b]: [Values<'_>; 2],
    found: Option<f64>,
    relative: f64,
    absolute: f64,
) {
    let context = (a.element(), a.len());
    let (a, b) = (a.to_f64(), b.to_f64());
    let expected = oracle::distance(metric, &a, &b);
    let (Some(found), Some(expected)) = (found, expected) else {
        return assert_eq!(found, expected, "{metric} on {context:?}");
    };
    // Near 0 the textbook formulas of the normalised metrics are themselves this noisy.
    let slack = match metric {
        Metric::Dot => absolute * oracle::length(&a) * oracle::length(&b),
        Metric::JensenShannon => 1e-15 / expected.max(1e-8),
        Metric::Cosine
        | Metric::Correlation
        | Metric::Hellinger
        | Metric::Kl
        | Metric::Haversine => 1e-13,
        _ => 0.0,
    };
    let in_a_float = relative > 1e-6 && found == f64::from(expected as f32);
    let close = found == expected
        || (expected.is_finite() && (found - expected).abs() <= relative * expected.abs() + slack);
    assert!(
        close || in_a_float,
        "{metric} on {context:?}: {found:e}, not {expected:e}"
    );
    if metric != Metric::Dot {
        let must_be_zero = a == b && metric != Metric::RussellRao;
        assert!(
            found >= 0.0 && (!must_be_zero || found == 0.0),
            "{metric} on {context:?}: {found:e}"
        );
    }
}

fn paired(job: &Job, metric: Metric, left: Vectors<'_>, right: Vectors<'_>) -> Vec<Option<f64>> {
    let distances = Pairs { left, right }.distances(job, metric).unwrap();
    distances
        .into_iter()
        .map(|distance| Some(distance).filter(|distance| !distance.is_nan()))
        .collect()
}

fn pairs(job: &Job) {
    let mut shapes: Vec<_> = Element::ALL.iter().map(|&element| (100, element)).collect();
    shapes.extend([1, 3, 16, 4097].map(|dim| (dim, Element::F32)));
    for_each(&shapes, |metric, dim, element| {
        let rows = hostile(metric, element, 50, dim, dim as u64);
        let rows = rows.vectors();
        // Equal rows, rows of each kind against plain ones and against each other, and a constant.
        for (left, right) in [
            (0..50, 0..50),
            (0..49, 1..50),
            (2..50, 0..48),
            (0..50, 4..5),
            (1..2, 0..50),
        ] {
            let (left, right) = (rows.slice(left), rows.slice(right));
            let found = paired(job, metric, left, right);
            assert_eq!(found.len(), left.len().max(right.len()));
            for (row, found) in found.into_iter().enumerate() {
                let pair = [left.row(row % left.len()), right.row(row % right.len())];
                check(metric, pair, found, 1e-12, 1e-14);
            }
        }
    });
}

/// Row i holds 4,096 times the value i.
fn long_rows(job: &Job) {
    let values: Vec<f32> = (0..2_100 * 4_096).map(|at| (at / 4_096) as f32).collect();
    let rows = Vectors::dense(Values::F32(&values), 4_096);
    let found = paired(job, Metric::L2, rows, rows.slice(0..1));
    assert!(
        found
            .into_iter()
            .eq((0..2_100).map(|row| Some(f64::from(64 * row))))
    );
}

/// Multiplying both vectors by a power of two changes each metric in a known way.
fn extreme_scales(job: &Job) {
    for_each(&[(37, Element::F64)], |metric, dim, _| {
        let degree = match metric {
            Metric::Haversine | Metric::BitHamming => return,
            Metric::L2 | Metric::L1 | Metric::Chebyshev | Metric::Minkowski(_) => 1,
            Metric::SquaredL2 | Metric::Dot => 2,
            _ => 0,
        };
        let mut rng = StdRng::seed_from_u64(1);
        let plain: Vec<f64> = (0..2 * dim)
            .map(|_| rng.random_range(1..16).into())
            .collect();
        let unscaled = oracle::distance(metric, &plain[..dim], &plain[dim..]).unwrap();
        for exponent in [-1020, -600, -300, 300, 600, 1020] {
            let scale = 2f64.powi(exponent);
            let rows = data::matrix(
                Element::F64,
                dim,
                &plain.iter().map(|x| x * scale).collect::<Vec<_>>(),
            );
            let found = paired(
                job,
                metric,
                rows.vectors().slice(0..1),
                rows.vectors().slice(1..2),
            )[0]
            .unwrap();
            let expected = (0..degree).fold(unscaled, |distance, _| distance * scale);
            assert!(
                found == expected || (found / expected - 1.0).abs() < 1e-12,
                "{metric} at 2^{exponent}: {found:e}, not {expected:e}"
            );
        }
    });
    // The products overflow, but their sum does not. The difference is far below the values.
    let one = |metric, a: &[f64], b: &[f64]| {
        paired(
            job,
            metric,
            Vectors::dense(a, a.len()),
            Vectors::dense(b, b.len()),
        )[0]
    };
    let huge = 2f64.powi(600);
    assert_eq!(one(Metric::Dot, &[huge, huge], &[huge, -huge]), Some(0.0));
    assert_eq!(
        one(Metric::L2, &[1.0, 1e-200], &[1.0, 2e-200]),
        Some(1e-200)
    );
}

fn mixed_lengths(job: &Job) {
    let values: &[f32] = &[0.0, 3.0, 4.0, 0.0, 0.0, f32::NAN];
    let spans = |spans: &[(usize, usize)]| -> Vec<_> {
        spans
            .iter()
            .map(|&(start, len)| Span { start, len })
            .collect()
    };
    let (left, right) = (
        spans(&[(0, 0), (1, 2), (2, 1), (3, 3), (4, 2)]),
        spans(&[(1, 2), (3, 2), (1, 1), (0, 1), (0, 2)]),
    );
    let (left, right) = (
        Vectors::ragged(values, &left),
        Vectors::ragged(values, &right),
    );
    assert_eq!(
        paired(job, Metric::L2, left, right),
        [None, Some(5.0), Some(1.0), None, None]
    );
    let error = Pairs {
        left,
        right: right.slice(0..1),
    }
    .distances(job, Metric::L2)
    .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("one has 1 values and another has 2"),
        "{error}"
    );
}

/// Checks one cell in `step`.
fn check_matrix(job: &Job, metric: Metric, queries: Vectors<'_>, base: Vectors<'_>, step: usize) {
    let mut pairwise = Pairwise::new(metric, base).unwrap();
    // The second batch finds the base on the device.
    for queries in [queries.slice(0..3), queries.slice(3..queries.len())] {
        let found = pairwise.distances(job, queries).unwrap();
        assert_eq!(found.cells.len(), queries.len() * base.len());
        for (index, &cell) in found.cells.iter().enumerate().step_by(step) {
            let (row, column) = (index / base.len(), index % base.len());
            let cell = (found.valid[row] && pairwise.valid()[column]).then_some(cell.into());
            check(
                metric,
                [queries.row(row), base.row(column)],
                cell,
                1e-4,
                1e-6,
            );
        }
    }
}

fn matrices(job: &Job) {
    use Element::{F16, F32, F64, I64};
    for_each(
        &[
            (1, F32),
            (3, F32),
            (3, F64),
            (100, F32),
            (100, F16),
            (100, F64),
            (33, I64),
            (4097, F32),
        ],
        |metric, dim, element| {
            let (rows, step) = if dim > 1000 { (25, 2) } else { (49, 1) };
            let rows = hostile(metric, element, rows, dim, 7 + dim as u64);
            check_matrix(job, metric, rows.vectors(), rows.vectors(), step);
        },
    );
}

fn several_tiles(job: &Job) {
    for_each(&[(40, Element::F32)], |metric, dim, element| {
        let rows = hostile(metric, element, 524, dim, 3);
        check_matrix(
            job,
            metric,
            rows.vectors().slice(250..524),
            rows.vectors(),
            23,
        );
    });
}

/// Rows of nearly equal values make every rounding error point one way. Their two clusters lie far
/// apart, so that no centre helps, and at distances on both sides of where the fast form gives up.
fn biased_rows(dim: usize) -> Matrix {
    let mut rng = StdRng::seed_from_u64(5);
    let mut values = Vec::new();
    for row in 0..64 {
        let levels: [f64; 2] = std::array::from_fn(|_| rng.random_range(0.5..2.0));
        let sign = |k: usize| {
            if row % 2 == 0 || (row % 4 == 1 && k < dim / 2) {
                1.0
            } else {
                -1.0
            }
        };
        values
            .extend((0..dim).map(|k| sign(k) * levels[2 * k / dim] * rng.random_range(0.999..1.0)));
    }
    data::matrix(Element::F32, dim, &values)
}

fn biased_products(job: &Job) {
    for dim in [32, 256, 1024, 1536, 2048] {
        let rows = biased_rows(dim);
        for metric in [Metric::SquaredL2, Metric::Cosine, Metric::Dot, Metric::L1] {
            check_matrix(job, metric, rows.vectors(), rows.vectors(), 1);
        }
    }
}

fn portable_product(job: &Job) {
    let (stream, rows) = (job.stream().unwrap(), biased_rows(300));
    let rows = rows.vectors();
    let device = DeviceRows::upload(&stream, rows.element(), (rows.len(), 300), |row| {
        rows.row(row)
    })
    .unwrap();
    for metric in [Metric::L2, Metric::Dot] {
        let method = Method::TensorCores(Product::Portable);
        let operand =
            Operand::new(&stream, metric, method, &device, &centre(metric, &rows)).unwrap();
        let cells = stream
            .download(&operand.distances(&stream, &device, &device).unwrap())
            .unwrap();
        for (index, &cell) in cells.iter().enumerate() {
            check(
                metric,
                [rows.row(index / rows.len()), rows.row(index % rows.len())],
                Some(cell.into()),
                1e-4,
                1e-6,
            );
        }
    }
}

fn small_memory(job: &Job) {
    let limited = Job::new(job.placement(), job.budget().with_limit(Some(1 << 20)));
    for metric in [Metric::Cosine, Metric::L1] {
        let rows = hostile(metric, Element::F32, 17_000, 64, 9);
        check_matrix(
            &limited,
            metric,
            rows.vectors().slice(0..200),
            rows.vectors(),
            101,
        );
    }
    assert!(
        limited.stats().bytes_to_device > 4 * 17_000 * 64 * 4,
        "the base stayed on the device"
    );
    // The suite asks this job to have launched a kernel too.
    mixed_lengths(job);
}

/// Rows on a line, whose distances are whole numbers. Only the last row of the matrix is fetched.
fn many_cells(job: &Job) {
    const ROWS: usize = 47_000;
    let stream = job.stream().unwrap();
    if stream.available_memory() < 5 * ROWS * ROWS {
        return mixed_lengths(job);
    }
    let values: Vec<f32> = (0..ROWS * 32)
        .map(|index| {
            if index % 32 == 0 {
                (index / 32) as f32
            } else {
                1.0
            }
        })
        .collect();
    let rows = Vectors::dense(&values[..], 32);
    let device =
        DeviceRows::upload(&stream, Element::F32, (ROWS, 32), |row| rows.row(row)).unwrap();
    for metric in [Metric::L1, Metric::L2] {
        let method = Method::choose(metric, 32, [Element::F32; 2]);
        let operand =
            Operand::new(&stream, metric, method, &device, &centre(metric, &rows)).unwrap();
        let mut last = vec![0.0; ROWS];
        stream
            .download_into(
                &operand.distances(&stream, &device, &device).unwrap(),
                (ROWS - 1) * ROWS,
                &mut last,
            )
            .unwrap();
        for (steps, &cell) in last.iter().rev().enumerate() {
            assert!(
                (cell - steps as f32).abs() <= 1e-4 * steps as f32,
                "{metric}: {cell}, not {steps}"
            );
        }
    }
}
