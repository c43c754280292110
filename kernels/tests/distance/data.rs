//! Seeded rows of the kinds that break fast distance code.

use datafusion_cuda_kernels::distance::Metric;
use datafusion_cuda_kernels::vectors::{Element, Matrix, Values};
use half::f16;
use rand::prelude::*;
use rand_distr::StandardNormal;

use super::oracle::is_distribution;

/// Every other row is plain noise. The rest are, in turn: far from the origin; near or equal to an
/// earlier row; sparse; constant; huge; tiny; spread over many exponents; and invalid.
pub fn hostile(metric: Metric, element: Element, rows: usize, dim: usize, seed: u64) -> Matrix {
    let mut rng = StdRng::seed_from_u64(seed);
    let is_float = matches!(element, Element::F16 | Element::F32 | Element::F64);
    let unit = if is_float { 1.0 } else { 40.0 };
    let extreme = match element {
        _ if metric == Metric::Haversine => 1.0,
        Element::F32 => 1e30,
        Element::F64 => 1e60,
        _ => 100.0,
    };
    let mut values: Vec<f64> = Vec::new();
    for row in 0..rows {
        let earlier = rng.random_range(0..row.max(1)) * dim;
        let nearness = 10f64.powf(rng.random_range(-7.0..0.0));
        let (level, flaw) = (rng.random_range(0.0..unit), rng.random_range(0..dim));
        for k in 0..dim {
            let noise = unit * rng.sample::<f64, _>(StandardNormal);
            let value = match row % 24 {
                1 if metric != Metric::Haversine => 1e4 + noise,
                3 | 5 => values[earlier + k] * (1.0 + nearness * noise),
                7 => values[earlier + k],
                9 => noise * f64::from(rng.random_bool(0.1)),
                11 => level,
                13 => noise * extreme,
                15 => noise / extreme,
                17 => noise * 2f64.powf(rng.random_range(-40.0..0.0)),
                19 => 0.0,
                21 if is_float && k == flaw => *[f64::NAN, f64::INFINITY, f64::NEG_INFINITY]
                    .choose(&mut rng)
                    .unwrap(),
                _ => noise,
            };
            values.push(if is_distribution(metric) && row % 24 != 23 {
                value.abs()
            } else {
                value
            });
        }
    }
    matrix(element, dim, &values)
}

/// Rounds `values` to the type `element`.
pub fn matrix(element: Element, dim: usize, values: &[f64]) -> Matrix {
    let mut matrix = Matrix::new(element, dim);
    macro_rules! push {
        ($convert:expr) => {
            matrix.push(Values::from(
                &values.iter().copied().map($convert).collect::<Vec<_>>()[..],
            ))
        };
    }
    match element {
        Element::F16 => push!(f16::from_f64),
        Element::F32 => push!(|x| x as f32),
        Element::F64 => push!(|x| x),
        Element::I8 => push!(|x| x as i8),
        Element::I16 => push!(|x| x as i16),
        Element::I32 => push!(|x| x as i32),
        Element::I64 => push!(|x| x as i64),
        Element::U8 => push!(|x| x as u8),
        Element::U16 => push!(|x| x as u16),
        Element::U32 => push!(|x| x as u32),
        Element::U64 => push!(|x| x as u64),
    }
    matrix
}
