//! The distances of some points from some others, on the CPU.

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::Space;
use super::integers::{self, Integers};
use crate::Result;
use crate::distance::Metric;
use crate::neighbors::{Rows, multiply};
use crate::primitives::prefetch;

/// Images are asked for this many bytes ahead of their use.
const AHEAD_BYTES: usize = 3072;
const LANES: usize = 16;

/// The points' images, end to end: centred and scaled, with outliers clamped.
pub(super) enum Images {
    Half(Vec<f16>),
    Single(Vec<f32>),
    /// The metric is no product, and reads the rows themselves.
    None,
}

impl Images {
    pub fn new(space: &Space<'_>) -> Self {
        fn all<T: bytemuck::Pod + Send>(
            space: &Space<'_>,
            most: f64,
            narrow: fn(&mut [T], &[f32]),
        ) -> Vec<T> {
            let (rows, frame, dim) = (space.points.rows(), &space.frame, space.format.dim);
            let mut images = bytemuck::zeroed_vec(rows.len() * dim);
            let each = images.par_chunks_mut(dim).enumerate().with_min_len(256);
            let start = || (vec![0.0; dim], vec![0.0; dim]);
            each.for_each_init(start, |(wide, single), (point, image)| {
                frame.embed(rows.row(point), wide);
                for ((value, wide), centre) in single.iter_mut().zip(wide).zip(&frame.centre) {
                    *value = ((*wide - centre) * frame.scale).clamp(-most, most) as f32;
                }
                narrow(image, single);
            });
            images
        }
        match (space.format.is_product(), space.format.is_half) {
            (true, true) => {
                Self::Half(all(space, f16::MAX.into(), <[f16]>::convert_from_f32_slice))
            }
            (true, false) => Self::Single(all(space, 1e15, <[f32]>::copy_from_slice)),
            (false, _) => Self::None,
        }
    }

    /// Writes an image, or asks for it if there is nowhere to write.
    #[inline(always)]
    fn read(&self, point: u32, dim: usize, to: Option<&mut [f32]>) {
        let range = point as usize * dim..(point as usize + 1) * dim;
        match (self, to) {
            (Self::Half(all), Some(to)) => all[range].convert_to_f32_slice(to),
            (Self::Single(all), Some(to)) => to.copy_from_slice(&all[range]),
            (Self::Half(all), None) => prefetch_all(&all[range]),
            (Self::Single(all), None) => prefetch_all(&all[range]),
            (Self::None, _) => {}
        }
    }
}

#[inline(always)]
pub(super) fn prefetch_all<T>(values: &[T]) {
    (values
        .iter()
        .step_by(64 / size_of::<T>())
        .chain(values.last()))
    .for_each(|value| prefetch(value));
}

/// One thread's copy of some points, its *members*.
pub(super) struct Tile<'a> {
    space: &'a Space<'a>,
    all: &'a Images,
    rows: Rows<'a>,
    pub members: Vec<u32>,
    /// The members' images are in one of these, divided by their scales.
    integers: Option<Integers>,
    images: Vec<f32>,
    scales: Vec<f32>,
    norms: Vec<f32>,
}

impl<'a> Tile<'a> {
    pub fn new(space: &'a Space<'a>, all: &'a Images) -> Self {
        Self {
            space,
            all,
            rows: space.points.rows(),
            members: Vec::new(),
            integers: Integers::new(space.format.dim).filter(|_| space.format.is_half),
            images: Vec::new(),
            scales: Vec::new(),
            norms: Vec::new(),
        }
    }

    /// Reads the members' images, less that of `origin`, so that norms are no larger than the tile is.
    pub fn load(&mut self, origin: u32) {
        if !matches!(self.all, Images::None) {
            load(self, origin);
        }
    }

    /// Writes, for each member, its distance from each of `others` to the start of its share of `distances`.
    /// Both tiles were loaded from one origin.
    pub fn compare(&self, others: &Self, distances: &mut [f32]) -> Result<()> {
        let stride = distances.len() / self.members.len();
        if !matches!(self.all, Images::None) {
            match self.integers.as_ref().zip(others.integers.as_ref()) {
                Some((own, others)) => own.multiply(others, distances),
                None => multiply(
                    &self.images,
                    &others.images,
                    self.space.format.dim,
                    distances,
                ),
            }
            finish(distances, self, others);
            return Ok(());
        }
        let metric = self.space.format.metric;
        let is_mirrored = std::ptr::eq(self, others) && metric.is_symmetric();
        let values = Vec::from_iter(
            others
                .members
                .iter()
                .map(|&other| self.rows.row(other as usize)),
        );
        for (a, &member) in self.members.iter().enumerate() {
            let own = self.rows.row(member as usize);
            for (b, &other) in
                values
                    .iter()
                    .enumerate()
                    .take(if is_mirrored { a } else { usize::MAX })
            {
                let distance = metric.distance(own, other)?.unwrap_or(f64::INFINITY);
                distances[a * stride + b] = (distance as f32).min(f32::MAX);
                if is_mirrored {
                    distances[b * stride + a] = distances[a * stride + b];
                }
            }
        }
        Ok(())
    }
}

/// Norms are raised, so that distances err upwards. One that rounding made too small would stay in its
/// list for good, while one that is too large is pushed out and found again.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn load(tile: &mut Tile<'_>, origin: u32) {
    let (format, all, members) = (tile.space.format, tile.all, &tile.members);
    let (dim, is_dot) = (format.dim, format.metric == Metric::Dot);
    let mut ahead = members.iter();
    (ahead.by_ref().take(AHEAD_BYTES.div_ceil(2 * dim)))
        .for_each(|&member| all.read(member, dim, None));
    // The origin lies past the images for now. Integers need room for one image at a time.
    let (kept, raise) = match &mut tile.integers {
        Some(integers) => {
            integers.resize(members.len());
            (1, integers::ERROR)
        }
        None => (members.len(), 16.0 * f32::EPSILON),
    };
    tile.images.resize((kept + 1) * dim, 0.0);
    let (images, shift) = tile.images.split_at_mut(kept * dim);
    match is_dot {
        true => shift.fill(0.0),
        false => all.read(origin, dim, Some(shift)),
    }
    tile.norms.clear();
    tile.scales.clear();
    for (row, &member) in members.iter().enumerate() {
        ahead.next().inspect(|&&member| all.read(member, dim, None));
        let image = &mut images[row.min(kept - 1) * dim..][..dim];
        all.read(member, dim, Some(image));
        let squared = subtract(image, shift);
        (tile.norms).push(if is_dot { 0.0 } else { (1.0 + raise) * squared });
        (tile.scales).push(match &mut tile.integers {
            Some(integers) => integers.write(row, image, squared),
            None => 1.0,
        });
    }
    tile.images.truncate(kept * dim);
}

/// Returns the squared norm of the difference.
#[inline(always)]
fn subtract(image: &mut [f32], shift: &[f32]) -> f32 {
    (image.iter_mut().zip(shift)).for_each(|(value, shift)| *value -= shift);
    let (mut sums, (chunks, rest)) = ([0.0; LANES], image.as_chunks::<LANES>());
    for chunk in chunks {
        sums = std::array::from_fn(|lane| sums[lane] + chunk[lane] * chunk[lane]);
    }
    // Without this the compiler shapes the loop above after the scalar sums below.
    let sums = std::hint::black_box(sums);
    let four: [f32; 4] =
        std::array::from_fn(|i| (sums[i] + sums[i + 8]) + (sums[i + 4] + sums[i + 12]));
    (four[0] + four[2]) + (four[1] + four[3]) + rest.iter().map(|value| value * value).sum::<f32>()
}

/// Turns products into distances, and the rest of each member's share into NaN.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn finish(products: &mut [f32], own: &Tile<'_>, others: &Tile<'_>) {
    let rows = products.chunks_exact_mut(products.len() / own.norms.len());
    for ((products, norm), scale) in rows.zip(&own.norms).zip(&own.scales) {
        let (products, rest) = products.split_at_mut(others.norms.len());
        for ((product, other_norm), other_scale) in
            products.iter_mut().zip(&others.norms).zip(&others.scales)
        {
            *product = norm + other_norm - 2.0 * scale * other_scale * *product;
        }
        rest.fill(f32::NAN);
    }
}
