//! The tile product, in both its forms, against a plain loop.

use datafusion_cuda_kernels::device::{Job, Launch, Program, Source};
use datafusion_cuda_kernels::primitives::product::{HEADER, HalfMatrix, Product, SLICE, StripGrid};
use half::f16;
use rand::prelude::*;
use rayon::prelude::*;

use crate::Suite;

static SOURCE: Source = Source {
    name: "test_product",
    code: include_str!("product.cu"),
    headers: &[HEADER],
};

pub fn add(suite: &mut Suite) {
    suite.compile(vec![Product::Native.specialise(Program::new(&SOURCE))]);
    suite.on_gpu("product::native", |job| matches(job, Product::Native));
    suite.on_gpu("product::portable", |job| matches(job, Product::Portable));
}

/// Also checks the error that the exact search assumes of tensor cores. Values of one sign, spread
/// over many exponents, lose the most when sums are truncated.
fn matches(job: &Job, product: Product) {
    let stream = job.stream().unwrap();
    let program = product.specialise(Program::new(&SOURCE));
    let kernel = |name| stream.kernel(&program, name).unwrap();
    let mut rng = StdRng::seed_from_u64(1);
    for (rows, columns, dim) in [(1, 1, 1), (130, 700, 100), (70, 300, 4097), (2100, 4200, 9)] {
        let mut operand = |rows: usize| {
            let value = |_| f16::from_f32(rng.random_range(-8.0f32..8.0).exp2()).to_f32();
            let values: Vec<f32> = (0..rows * dim).map(value).collect();
            let matrix = HalfMatrix::alloc(&stream, rows, dim).unwrap();
            let launch = Launch::covering(matrix.padded_rows() * matrix.slices() * SLICE / 2, 256);
            let (plain, halves) = (stream.upload(&values).unwrap(), matrix.halves());
            let [rows, dim, slices] = [rows, dim, matrix.slices()].map(|size| size as u32);
            // SAFETY: the kernel stays within the sizes it is given.
            unsafe {
                stream.launch(
                    kernel("pack"),
                    launch,
                    &[&plain, &rows, &dim, &halves, &slices],
                )
            }
            .unwrap();
            (values, matrix)
        };
        let ((a, left), (b, right)) = (operand(rows), operand(columns));
        let width = right.padded_rows();
        let matrix = stream.zeros::<f32>(left.padded_rows() * width).unwrap();
        let grid = StripGrid::new(stream.gpu(), rows, 0..columns);
        let launch = product.launch(stream.gpu(), grid.count());
        let (slices, left, right) = (left.slices() as u32, left.halves(), right.halves());
        // SAFETY: the matrix covers the padded operands.
        unsafe {
            stream.launch(
                kernel("multiply"),
                launch,
                &[&left, &right, &slices, &grid, &matrix],
            )
        }
        .unwrap();
        let matrix = stream.download(&matrix).unwrap();
        let tolerance = (dim + 8) as f64 * 2f64.powi(-22);
        a.par_chunks(dim)
            .zip(matrix.par_chunks(width))
            .for_each(|(a, sums)| {
                for (b, &sum) in b.chunks(dim).zip(sums) {
                    let exact: f64 = a
                        .iter()
                        .zip(b)
                        .map(|(&a, &b)| f64::from(a) * f64::from(b))
                        .sum();
                    assert!(
                        (f64::from(sum) - exact).abs() <= tolerance * exact,
                        "{sum} for {exact} at {dim}"
                    );
                }
            });
    }
}
