//! Gathering incoming rows into pieces, on the host or straight onto the device.

use std::ops::Range;

use super::domain::float_key;
use super::store::Pieces;
use super::{Domain, Rows};
use crate::Result;
use crate::device::{Appender, Stream};
use crate::primitives::buckets::{LooseRows, MOST_BUCKETS};
use crate::primitives::group::DevicePiece;
use crate::primitives::rows::Layout;

/// A piece on the host is small enough to be reordered inside the second-level cache, but has
/// this many rows for each bucket, so that gathering one reads long runs.
const SMALLEST_HOST_PIECE: usize = 1 << 15;
const ROWS_PER_BUCKET: usize = 256;

/// Rows that are arriving.
#[derive(Clone, Copy)]
pub(super) enum Incoming<'a> {
    Values(Domain, Rows<'a>),
    /// The words of rows that are keys already.
    Encoded(&'a [u64]),
}

impl Incoming<'_> {
    /// The rows of a range, which have `row_words` words once they are written.
    pub(super) fn slice(self, rows: Range<usize>, row_words: usize) -> Self {
        let scaled = |words: usize| rows.start * words..rows.end * words;
        match self {
            Self::Encoded(words) => Self::Encoded(&words[scaled(row_words)]),
            Self::Values(domain, all) => {
                let (values, weights) = (
                    &all.values[scaled(domain.words())],
                    all.weights.map(|all| &all[scaled(1)]),
                );
                Self::Values(domain, Rows { values, weights })
            }
        }
    }

    /// Fills `to` with the rows from `start` on.
    fn write(self, start: usize, row_words: usize, to: &mut [u64]) {
        match self.slice(start..start + to.len() / row_words, row_words) {
            Self::Values(domain, rows) => domain.encode(rows.values, rows.weights, to),
            Self::Encoded(words) => to.copy_from_slice(words),
        }
    }
}

pub(super) struct Intake {
    layout: Layout,
    closed: Pieces,
    closed_bytes: usize,
    host: LooseRows,
    has_filled: bool,
    device: Option<Filling>,
    spare: Vec<u64>,
}

struct Filling {
    len: usize,
    rows: Appender<u64>,
    ids: Appender<u8>,
    id_bytes: usize,
}

/// The bus is the limit, so ids cross it in as few bytes as hold them.
fn id_bytes(groups: Option<usize>) -> usize {
    match groups {
        None => 0,
        Some(..=0x100) => 1,
        Some(..=0x1_0000) => 2,
        Some(_) => 4,
    }
}

impl Intake {
    pub(super) fn new(layout: Layout) -> Self {
        Self {
            layout,
            closed: Pieces::default(),
            closed_bytes: 0,
            host: LooseRows::default(),
            has_filled: false,
            device: None,
            spare: Vec::new(),
        }
    }

    /// Takes as many of `len` rows as the current piece holds, and says how many.
    pub(super) fn push_to_host(
        &mut self,
        len: usize,
        ids: &[u32],
        groups: usize,
        incoming: Incoming,
    ) -> usize {
        let (words, start) = (self.layout.words(), self.host.rows.len());
        let full = SMALLEST_HOST_PIECE.max(ROWS_PER_BUCKET * groups.min(MOST_BUCKETS));
        let len = len.min(full - start / words);
        let end = start + len * words;
        if end > self.host.rows.capacity() {
            // Once a piece has filled up, the next will too.
            let rows = if self.has_filled {
                full
            } else {
                (end.max(2 * start) / words).min(full)
            };
            self.host.rows.reserve_exact(rows * words - start);
            self.host.ids.reserve_exact(if ids.is_empty() {
                0
            } else {
                rows - self.host.ids.len()
            });
        }
        self.host.rows.resize(end, 0);
        incoming.write(0, words, &mut self.host.rows[start..]);
        self.host.ids.extend_from_slice(&ids[..len.min(ids.len())]);
        if end == full * words {
            self.has_filled = true;
            self.close_host(groups);
        }
        len
    }

    /// Makes sure that a piece on the device has room, and ids wide enough for `groups`. Says whether
    /// it could: if not, the CPU is to take over.
    pub(super) fn open_on_device(
        &mut self,
        stream: &Stream,
        groups: Option<usize>,
        rows: usize,
    ) -> Result<bool> {
        let id_bytes = id_bytes(groups);
        let fits = |piece: &Filling| piece.rows.room() > 0 && piece.id_bytes >= id_bytes;
        if !self.device.as_ref().is_some_and(fits) {
            // A piece that cannot be closed has lost its rows, so the CPU could not take over.
            self.close_device()?;
            let open = || {
                Ok(Filling {
                    len: 0,
                    rows: Appender::new(stream.alloc(rows * self.layout.words())?),
                    ids: Appender::new(stream.alloc(rows * id_bytes)?),
                    id_bytes,
                })
            };
            self.device = stream.job().or_cpu(open())?;
        }
        Ok(self.device.is_some())
    }

    /// As [`Self::push_to_host`], to the open piece on the device.
    pub(super) fn push_to_device(
        &mut self,
        len: usize,
        ids: &[u32],
        incoming: Incoming,
    ) -> Result<usize> {
        let Some(piece) = &mut self.device else {
            return Ok(0);
        };
        let (words, id_bytes) = (self.layout.words(), piece.id_bytes);
        let len = len.min(piece.rows.room() / words);
        if let Incoming::Values(
            Domain::Float,
            Rows {
                values,
                weights: None,
            },
        ) = incoming
        {
            piece
                .rows
                .append_mapped(&values[..len], |bits| float_key(f64::from_bits(bits)))?;
        } else if words.is_power_of_two() {
            piece.rows.append(len * words, |start, slab| {
                incoming.write(start / words, words, slab)
            })?;
        } else {
            // A slab may end inside a row.
            self.spare.resize(len * words, 0);
            incoming.write(0, words, &mut self.spare);
            let copy =
                |start, slab: &mut [u64]| slab.copy_from_slice(&self.spare[start..][..slab.len()]);
            piece.rows.append(len * words, copy)?;
        }
        let write = |start, slab: &mut [u8]| narrow(&ids[start / id_bytes..], id_bytes, slab);
        piece.ids.append(len * id_bytes, write)?;
        piece.len += len;
        Ok(len)
    }

    /// All the rows since the last call.
    pub(super) fn take(&mut self, groups: usize) -> Result<Pieces> {
        self.close_host(groups);
        self.close_device()?;
        self.closed_bytes = 0;
        Ok(std::mem::take(&mut self.closed))
    }

    pub(super) fn host_bytes(&self) -> usize {
        self.closed_bytes + self.host.heap_bytes()
    }

    fn close_host(&mut self, groups: usize) {
        if !self.host.rows.is_empty() {
            let piece = self.host.drain_into_piece(self.layout, groups);
            self.closed_bytes += piece.heap_bytes();
            self.closed.host.push(piece);
        }
    }

    fn close_device(&mut self) -> Result<()> {
        if let Some(piece) = self.device.take() {
            self.closed.device.push(DevicePiece {
                len: piece.len,
                rows: piece.rows.finish()?,
                ids: piece.ids.finish()?,
                id_bytes: piece.id_bytes,
            });
        }
        Ok(())
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512bw", "x86_64+avx2"))]
fn narrow(ids: &[u32], id_bytes: usize, to: &mut [u8]) {
    match id_bytes {
        1 => to.iter_mut().zip(ids).for_each(|(to, &id)| *to = id as u8),
        2 => {
            let to: &mut [u16] = bytemuck::cast_slice_mut(to);
            to.iter_mut().zip(ids).for_each(|(to, &id)| *to = id as u16);
        }
        _ => to.copy_from_slice(&bytemuck::cast_slice(ids)[..to.len()]),
    }
}
