//! Gathering incoming rows into pieces, on the host or straight onto the device.

use super::store::Pieces;
use crate::Result;
use crate::device::{Appender, Stream};
use crate::primitives::group::{DevicePiece, HostPiece};

/// Small enough to be reordered inside the second-level cache.
const HOST_PIECE_ROWS: usize = 1 << 17;

/// Writes rows, from the one with the given index on.
pub(super) type Fill<'a> = &'a dyn Fn(usize, &mut [u64]);

pub(super) struct Intake {
    row_words: usize,
    closed: Pieces,
    closed_bytes: usize,
    host: HostPiece,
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
    pub(super) fn new(row_words: usize) -> Self {
        Self {
            row_words,
            closed: Pieces::default(),
            closed_bytes: 0,
            host: HostPiece::default(),
            device: None,
            spare: Vec::new(),
        }
    }

    /// Takes as many of `len` rows as the current piece holds, and says how many.
    pub(super) fn push_to_host(&mut self, len: usize, ids: &[u32], fill: Fill) -> usize {
        let start = self.host.rows.len();
        let len = len.min(HOST_PIECE_ROWS - start / self.row_words);
        let end = start + len * self.row_words;
        if end > self.host.rows.capacity() {
            // Once a piece has filled up, the next will too.
            let wanted = if self.closed_bytes > 0 {
                usize::MAX
            } else {
                end.max(2 * start)
            };
            let rows = (wanted / self.row_words).min(HOST_PIECE_ROWS);
            self.host.rows.reserve_exact(rows * self.row_words - start);
            self.host.ids.reserve_exact(if ids.is_empty() {
                0
            } else {
                rows - self.host.ids.len()
            });
        }
        self.host.rows.resize(end, 0);
        fill(0, &mut self.host.rows[start..]);
        self.host.ids.extend_from_slice(&ids[..len.min(ids.len())]);
        if end == HOST_PIECE_ROWS * self.row_words {
            self.close_host();
        }
        len
    }

    /// Makes sure that a piece on the device has room, and ids wide enough for `groups`.
    pub(super) fn open_on_device(
        &mut self,
        stream: &Stream,
        groups: Option<usize>,
        rows: usize,
    ) -> Result<()> {
        let id_bytes = id_bytes(groups);
        let fits = |piece: &Filling| piece.rows.room() > 0 && piece.id_bytes >= id_bytes;
        if !self.device.as_ref().is_some_and(fits) {
            self.close_device()?;
            self.device = Some(Filling {
                len: 0,
                rows: Appender::new(stream.alloc(rows * self.row_words)?),
                ids: Appender::new(stream.alloc(rows * id_bytes)?),
                id_bytes,
            });
        }
        Ok(())
    }

    /// As [`Self::push_to_host`], to the open piece on the device.
    pub(super) fn push_to_device(&mut self, len: usize, ids: &[u32], fill: Fill) -> Result<usize> {
        let Some(piece) = &mut self.device else {
            return Ok(0);
        };
        let (words, id_bytes) = (self.row_words, piece.id_bytes);
        let len = len.min(piece.rows.room() / words);
        if words.is_power_of_two() {
            piece
                .rows
                .append(len * words, |start, slab| fill(start / words, slab))?;
        } else {
            // A slab may end inside a row.
            self.spare.resize(len * words, 0);
            fill(0, &mut self.spare);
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
    pub(super) fn take(&mut self) -> Result<Pieces> {
        self.close_host();
        self.close_device()?;
        self.closed_bytes = 0;
        Ok(std::mem::take(&mut self.closed))
    }

    pub(super) fn host_bytes(&self) -> usize {
        self.closed_bytes + self.host.heap_bytes()
    }

    fn close_host(&mut self) {
        if !self.host.rows.is_empty() {
            self.closed_bytes += self.host.heap_bytes();
            self.closed.host.push(std::mem::take(&mut self.host));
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
