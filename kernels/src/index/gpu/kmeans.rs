//! k-means on the GPU. The host queues every round and waits once.

use half::f16;

use super::{Operand, Packer, THREADS, WARP, programs, upload_if_fits};
use crate::Result;
use crate::device::{Buffer, Launch, Stream};
use crate::distance::Metric;
use crate::index::clusters::image_metric;
use crate::index::kmeans::{Kmeans, Trained, balances};
use crate::neighbors::bound::Frame;
use crate::neighbors::{Mirror, Rows};
use crate::primitives::product::{HalfMatrix, Product, SLICE, TILE_ROWS};

const SAMPLE_PER_CENTRE: usize = 128;
const ROUNDS: u32 = 10;
/// The most that the halves of the sample, or of a piece of the rows, may take.
const PIECE_BYTES: usize = 2 << 30;

/// Also returns the rows on the device, if they fit there. Otherwise they pass through it piece by piece.
pub(crate) fn train(
    stream: &Stream,
    metric: Metric,
    frame: &Frame,
    rows: &Rows<'_>,
    kmeans: Kmeans<'_>,
) -> Result<(Trained, Option<Mirror>)> {
    let (dim, element) = (frame.centre.len(), rows.element());
    stream.load(&[
        programs::kmeans(),
        programs::pack(image_metric(metric), element),
    ])?;
    let raw = upload_if_fits(stream, rows, dim)?;
    let packer = Packer::new(stream, image_metric(metric), element, frame)?;
    let pack = |picks: &[u32]| match &raw {
        Some(raw) => packer.pack(stream, raw, Some(&stream.upload(picks)?), picks.len()),
        None => {
            let order = rows.origins(picks.iter().map(|&row| row as usize));
            packer.pack(
                stream,
                &Mirror::of(stream, &rows.clone().ordered(&order), dim)?,
                None,
                picks.len(),
            )
        }
    };
    let halves = HalfMatrix::alloc(stream, kmeans.clusters, dim)?;
    let centres = Operand {
        biases: stream.alloc(halves.padded_rows())?,
        halves,
    };
    let plain = stream.alloc::<f16>(kmeans.clusters * dim)?;
    let (sums, sizes) = (
        stream.alloc::<i64>(plain.len())?,
        stream.alloc::<u32>(kmeans.clusters)?,
    );
    let half_bytes = 2 * dim.next_multiple_of(SLICE);
    let row_bytes = 16
        + half_bytes
        + if raw.is_some() {
            0
        } else {
            dim * element.size()
        };
    let most = (stream.available_memory() / 2 / row_bytes)
        .min(PIECE_BYTES / half_bytes)
        .max(1);

    let picks = kmeans.sample(most.min(kmeans.clusters * SAMPLE_PER_CENTRE));
    let sample = pack(&picks)?;
    let (homes, squares) = (stream.alloc(picks.len())?, stream.alloc(picks.len())?);
    let [accumulate, update] =
        ["accumulate", "update"].map(|name| stream.kernel(&programs::kmeans(), name));
    let (accumulate, update) = (accumulate?, update?);
    let (from, count, width) = (sample.halves.halves(), picks.len() as u32, dim as u32);
    for round in 0..=ROUNDS {
        if round > 0 {
            assign(stream, &sample, &centres, &homes, &squares)?;
            stream.fill_bytes(&sums, 0)?;
            stream.fill_bytes(&sizes, 0)?;
            // SAFETY: there is a warp for each row, and each home is a centre.
            unsafe {
                stream.launch(
                    accumulate,
                    Launch::covering(WARP * picks.len(), THREADS),
                    &[&from, &count, &width, &homes, &sums, &sizes],
                )
            }?;
        }
        let launch = Launch::covering(WARP * centres.halves.padded_rows(), THREADS);
        let (balances, to, clusters) = (
            u32::from(balances(round, ROUNDS)),
            centres.halves.halves(),
            kmeans.clusters as u32,
        );
        // SAFETY: there is a warp for each padded centre, and at least as many rows as centres.
        unsafe {
            stream.launch(
                update,
                launch,
                &[
                    &from,
                    &count,
                    &width,
                    &homes,
                    &sums,
                    &sizes,
                    &round,
                    &balances,
                    &to,
                    &clusters,
                    &centres.biases,
                    &plain,
                ],
            )
        }?;
    }
    drop((sample, homes, squares, sums));

    let (homes, squares) = (vec![0; kmeans.rows.len()], vec![0.0; kmeans.rows.len()]);
    let mut trained = Trained {
        centres: stream.download(&plain)?,
        homes,
        squares,
    };
    let outputs = trained
        .homes
        .chunks_mut(most)
        .zip(trained.squares.chunks_mut(most));
    for (picks, (to_homes, to_squares)) in kmeans.rows.chunks(most).zip(outputs) {
        let (homes, squares) = (stream.alloc(picks.len())?, stream.alloc(picks.len())?);
        assign(stream, &pack(picks)?, &centres, &homes, &squares)?;
        stream.download_into(&homes, 0, to_homes)?;
        stream.download_into(&squares, 0, to_squares)?;
    }
    Ok((trained, raw))
}

fn assign(
    stream: &Stream,
    rows: &Operand,
    centres: &Operand,
    homes: &Buffer<u32>,
    squares: &Buffer<f32>,
) -> Result<()> {
    let kernel = stream.kernel(&programs::kmeans(), "assign")?;
    let launch = Product::Native.launch(stream.gpu(), homes.len().div_ceil(TILE_ROWS));
    let (left, right, slices) = (
        rows.halves.halves(),
        centres.halves.halves(),
        rows.halves.slices() as u32,
    );
    // SAFETY: both operands and their biases are padded to whole tiles, and each row has a home and a square.
    unsafe {
        stream.launch(
            kernel,
            launch,
            &[
                &left,
                &right,
                &slices,
                &(homes.len() as u32),
                &rows.biases,
                &centres.biases,
                homes,
                squares,
            ],
        )
    }
}
