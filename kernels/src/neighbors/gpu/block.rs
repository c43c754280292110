//! Rows on the device as the user gave them, each with a flag that says whether it is valid.

use std::ops::Range;
use std::sync::mpsc;
use std::{iter, thread};

use super::{THREADS, lanes, source};
use crate::device::{Buffer, Kernel, Launch, Program, Source, Stream};
use crate::distance::Metric;
use crate::neighbors::bound::QUERY_SIZE;
use crate::neighbors::{Rows, Search};
use crate::primitives::product::Product;
use crate::vectors::Element;
use crate::{Error, Result};

static PREPARE: Source = source("neighbors_prepare", include_str!("prepare.cu"));

/// Each piece costs about a millisecond of launches and merging, and the search of the last one
/// cannot overlap a copy. So each is half of what is left, until no more than this is.
const LAST_PIECE_BYTES: usize = 192 << 20;

pub(super) fn program(metric: Metric, element: Element, dim: usize) -> Program {
    let program = Product::Portable
        .specialise(Program::new(&PREPARE))
        .define("METRIC", metric.cuda_type())
        .define("ELEMENT", element.cuda_type())
        .define("ROW_LANES", lanes(dim))
        .define("QUERY_SIZE", QUERY_SIZE);
    match Search::nearest(metric, 1).is_product() {
        true => program.define("DOT", u8::from(metric == Metric::Dot)),
        false => program,
    }
}

pub(super) struct Block {
    /// The number of the first row among all the rows.
    pub first: usize,
    pub element: Element,
    pub values: Buffer<u8>,
    pub valid: Buffer<u8>,
    dim: usize,
    program: Program,
}

impl Block {
    /// Uploads `range` of `rows`, and calls `arrived` with each piece while the next is being copied.
    pub fn upload(
        stream: &Stream,
        metric: Metric,
        rows: &Rows<'_>,
        range: Range<usize>,
        dim: usize,
        mut arrived: impl FnMut(&Self, Range<usize>) -> Result<()>,
    ) -> Result<Self> {
        let (first, rows) = (range.start, rows.slice(range));
        let row_bytes = dim * rows.element().size();
        let block = Self {
            first,
            element: rows.element(),
            values: stream.alloc(rows.len() * row_bytes)?,
            valid: stream.upload(bytemuck::cast_slice(&rows.fit(metric, dim)?))?,
            dim,
            program: program(metric, rows.element(), dim),
        };
        let copy = |stream: &Stream, piece: &Range<usize>| {
            let bytes = piece.start * row_bytes..piece.end * row_bytes;
            stream.upload_with(&block.values, bytes.clone(), 1, |start, slab| {
                rows.copy_bytes(dim, bytes.start + start, slab);
            })
        };
        let mut receive = |piece: Range<usize>| {
            block.validate(stream, piece.clone())?;
            arrived(&block, first + piece.start..first + piece.end)
        };
        let piece_from = |start: usize| {
            let left = rows.len() - start;
            start
                ..start
                    + if left * row_bytes > LAST_PIECE_BYTES {
                        left.div_ceil(2)
                    } else {
                        left
                    }
        };
        if piece_from(0).len() == rows.len() {
            copy(stream, &(0..rows.len()))?;
            receive(0..rows.len())?;
            return Ok(block);
        }

        let copier = stream.job().stream()?;
        copier.wait_for(stream)?;
        // A stream that waits for the copier marks the end of one piece, whatever is queued after it.
        let copy_and_mark = |piece: Range<usize>| -> Result<(Stream, Range<usize>)> {
            copy(&copier, &piece)?;
            let mark = copier.job().stream()?;
            mark.wait_for(&copier)?;
            Ok((mark, piece))
        };
        let result = thread::scope(|scope| {
            let (sender, receiver) = mpsc::channel();
            let next =
                |piece: &Range<usize>| (piece.end < rows.len()).then(|| piece_from(piece.end));
            let mut pieces = iter::successors(Some(piece_from(0)), next);
            let send_all = move || pieces.all(|piece| sender.send(copy_and_mark(piece)).is_ok());
            let spawned = thread::Builder::new()
                .name("cuda-upload".into())
                .spawn_scoped(scope, send_all);
            spawned.map_err(|error| Error::Driver(format!("no thread for an upload: {error}")))?;
            receiver.into_iter().try_for_each(|copied| {
                let (mark, piece) = copied?;
                stream.wait_for(&mark)?;
                receive(piece)
            })
        });
        stream.wait_for(&copier).and(result).map(|()| block)
    }

    /// Whether each row is valid, once the work queued so far is done.
    pub fn validity(&self) -> Result<Vec<bool>> {
        let flags = self.valid.stream().download(&self.valid)?;
        Ok(flags.into_iter().map(|flag| flag != 0).collect())
    }

    /// A kernel of `prepare.cu`, for these rows' type.
    pub fn kernel(&self, stream: &Stream, name: &str) -> Result<Kernel> {
        stream.kernel(&self.program, name)
    }

    fn validate(&self, stream: &Stream, rows: Range<usize>) -> Result<()> {
        let launch = Launch::covering(rows.len() * lanes(self.dim), THREADS);
        let values = self.values.at(rows.start * self.dim * self.element.size());
        let (dim, valid, count) = (
            self.dim as u32,
            self.valid.at(rows.start),
            rows.len() as u32,
        );
        // SAFETY: the rows lie in the block, and have the program's type.
        unsafe {
            stream.launch(
                self.kernel(stream, "validate")?,
                launch,
                &[&values, &dim, &valid, &count],
            )
        }
    }
}
