//! A table on the device, from which searches gather their rows in place of uploading them.

use std::fmt;

use super::{THREADS, source};
use crate::Result;
use crate::device::{Buffer, DevicePtr, Launch, Program, Source, Stream};
use crate::neighbors::Rows;

static SOURCE: Source = source("neighbors_mirror", include_str!("mirror.cu"));

/// Rows are copied in the widest words that divide them.
pub(super) fn program(row_bytes: usize) -> (Program, usize) {
    let words = [("uint4", 16), ("u32", 4)];
    let (word, size) = (words
        .into_iter()
        .find(|word| row_bytes.is_multiple_of(word.1)))
    .unwrap_or(("u8", 1));
    (Program::new(&SOURCE).define("WORD", word), size)
}

pub(crate) struct Mirror {
    values: Buffer<u8>,
    dim: usize,
}

impl fmt::Debug for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mirror of {} bytes", self.values.len())
    }
}

impl Mirror {
    /// Uploads the table that `rows` are taken from, if they are most of it and it leaves a search room.
    pub fn upload(stream: &Stream, rows: &Rows<'_>, dim: usize) -> Result<Option<Self>> {
        let table = rows.table();
        let bytes = table.len() * dim * table.element().size();
        if 2 * rows.len() < table.len() || bytes > stream.available_memory() / 4 {
            return Ok(None);
        }
        Self::of(stream, &table, dim).map(Some)
    }

    /// Uploads `table`, in its order. Rows of any length but `dim` become zeros.
    pub fn of(stream: &Stream, table: &Rows<'_>, dim: usize) -> Result<Self> {
        let bytes = table.len() * dim * table.element().size();
        let values =
            stream.upload_filled(bytes, |start, slab| table.copy_bytes(dim, start, slab))?;
        stream.synchronize()?;
        Ok(Self { values, dim })
    }

    pub fn values(&self) -> &Buffer<u8> {
        &self.values
    }

    pub(super) fn dim(&self) -> usize {
        self.dim
    }

    /// Fills `to` with `rows`, which are taken from this mirror's table.
    pub(super) fn gather(&self, stream: &Stream, rows: &Rows<'_>, to: &Buffer<u8>) -> Result<()> {
        let picks = Vec::from_iter((0..rows.len()).map(|row| rows.origin(row) as u32));
        self.copy(stream, &picks, self.dim * rows.element().size(), to)
    }

    /// A copy of these rows of the table.
    pub fn pick(&self, stream: &Stream, picks: &[u32], row_bytes: usize) -> Result<Buffer<u8>> {
        let to = stream.alloc(picks.len() * row_bytes)?;
        self.copy(stream, picks, row_bytes, &to).map(|()| to)
    }

    fn copy(
        &self,
        stream: &Stream,
        picks: &[u32],
        row_bytes: usize,
        to: &Buffer<u8>,
    ) -> Result<()> {
        assert_eq!(to.len(), picks.len() * row_bytes);
        let picks = stream.upload(picks)?;
        let (program, word) = program(row_bytes);
        let (row_words, words) = ((row_bytes / word) as u64, (to.len() / word) as u64);
        let launch = Launch::covering((words as usize).min(1 << 22), THREADS);
        // SAFETY: the picks are rows of the table, and `to` has room for them.
        unsafe {
            stream.launch(
                stream.kernel(&program, "gather")?,
                launch,
                &[&self.values, &picks, &row_words, &words, to],
            )
        }?;
        // The mirror is freed in the order of its own stream.
        self.values.stream().wait_for(stream)
    }
}

impl Rows<'_> {
    /// A copy on the device, from their mirror if they have one. Rows of any length but `dim` become zeros.
    pub(crate) fn to_device(&self, stream: &Stream, dim: usize) -> Result<Buffer<u8>> {
        let bytes = self.len() * dim * self.element().size();
        let Some(mirror) = self.mirror.filter(|mirror| mirror.dim == dim) else {
            return stream.upload_filled(bytes, |start, slab| self.copy_bytes(dim, start, slab));
        };
        let values = stream.alloc(bytes)?;
        mirror.gather(stream, self, &values).map(|()| values)
    }
}

/// Rows that kernels read where they lie: in their mirror, or else in a copy of their own.
pub(crate) struct Placed<'a> {
    values: Either<'a>,
    /// Where each row is among the values.
    pub picks: Buffer<u32>,
}

enum Either<'a> {
    Mirror(&'a Mirror),
    Own(Buffer<u8>),
}

impl<'a> Placed<'a> {
    pub fn new(stream: &Stream, rows: &Rows<'a>, dim: usize) -> Result<Self> {
        if let Some(mirror) = rows.mirror.filter(|mirror| mirror.dim == dim) {
            let picks = Vec::from_iter((0..rows.len()).map(|row| rows.origin(row) as u32));
            return Ok(Self {
                values: Either::Mirror(mirror),
                picks: mirror.values.stream().upload(&picks)?,
            });
        }
        Ok(Self {
            values: Either::Own(rows.to_device(stream, dim)?),
            picks: stream.upload(&Vec::from_iter(0..rows.len() as u32))?,
        })
    }

    /// The stream on which the rows must be read, as they are freed in its order.
    pub fn stream(&self) -> &Stream {
        self.picks.stream()
    }

    pub fn values(&self) -> DevicePtr {
        match &self.values {
            Either::Mirror(mirror) => mirror.values.at(0),
            Either::Own(values) => values.at(0),
        }
    }
}
