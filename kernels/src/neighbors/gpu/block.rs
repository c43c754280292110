//! Rows on the device as the user gave them, each with a flag that says whether it is valid.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use super::{THREADS, lanes, source};
use crate::device::{Buffer, Kernel, Launch, Program, Source, Stream};
use crate::distance::Metric;
use crate::neighbors::bound::QUERY_SIZE;
use crate::neighbors::{Rows, Search, pieces};
use crate::primitives::product::{Product, TILE_COLUMNS};
use crate::vectors::Element;
use crate::{Error, Result};

static PREPARE: Source = source("neighbors_prepare", include_str!("prepare.cu"));

/// Each piece costs a scan some launches, and the scan of the last one cannot overlap a copy. So each
/// is half of what is left, until no more than this is.
const LAST_PIECE_BYTES: usize = 64 << 20;
/// The flags that are read back at a time.
const FLAGS: usize = 1 << 20;

pub(super) fn program(metric: Metric, element: Element, dim: usize) -> Program {
    let program = Product::Portable
        .specialise(Program::new(&PREPARE))
        .define("METRIC", metric.cuda_type())
        .define("ELEMENT", element.cuda_type())
        .define("ROW_LANES", lanes(dim))
        .define("QUERY_SIZE", QUERY_SIZE);
    match Search::nearest(metric, 1).is_product() {
        true => program
            .define("DOT", u8::from(metric == Metric::Dot))
            .define("IMAGE", metric.cuda_type()),
        false => program,
    }
}

pub(super) struct Block {
    /// The block's place among all the rows. The rest counts from its start.
    pub rows: Range<usize>,
    pub element: Element,
    /// Kernels may read only the rows that were waited for, with [`Block::wait`].
    pub values: Buffer<u8>,
    pub valid: Buffer<u8>,
    dim: usize,
    program: Program,
    arriving: RefCell<Arriving>,
}

#[derive(Default)]
struct Arriving {
    /// The pieces not yet waited for, last first.
    pieces: Vec<Range<usize>>,
    /// For each piece, a stream that is done when its copy is.
    marks: Option<Receiver<Result<Stream>>>,
}

impl Block {
    /// Uploads `range` of `rows`, and calls `work` while they are still being copied.
    pub fn upload(
        stream: &Stream,
        metric: Metric,
        rows: &Rows<'_>,
        range: Range<usize>,
        dim: usize,
        work: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<Self> {
        let rows = rows.slice(range.clone());
        let row_bytes = dim * rows.element().size();
        let block = Self {
            rows: range,
            element: rows.element(),
            values: stream.alloc(rows.len() * row_bytes)?,
            valid: match rows.fit(metric, dim)? {
                Some(flags) => stream.upload(bytemuck::cast_slice(&flags))?,
                None => stream
                    .alloc(rows.len())
                    .and_then(|flags| stream.fill_bytes(&flags, 1).map(|()| flags))?,
            },
            dim,
            program: program(metric, rows.element(), dim),
            arriving: RefCell::default(),
        };
        let values = &block.values;
        let copy = |stream: &Stream, piece: &Range<usize>| {
            let bytes = piece.start * row_bytes..piece.end * row_bytes;
            stream.upload_with(values, bytes.clone(), 1, |start, slab| {
                rows.copy_bytes(dim, bytes.start + start, slab);
            })
        };
        let pieces = halving(rows.len(), row_bytes);
        let mirror = rows.mirror.filter(|mirror| mirror.dim() == dim);
        if mirror.is_some() || pieces.len() == 1 {
            let whole = 0..rows.len();
            match mirror {
                Some(mirror) => mirror.gather(stream, &rows, values)?,
                None => copy(stream, &whole)?,
            }
            block.validate(stream, &whole)?;
            return work(&block).map(|()| block);
        }

        let copier = stream.job().stream()?;
        copier.wait_for(stream)?;
        // A stream that waits for the copier marks the end of one piece, whatever is queued after it.
        let copy_and_mark = |piece: &Range<usize>| {
            copy(&copier, piece)?;
            let mark = copier.job().stream()?;
            mark.wait_for(&copier).map(|()| mark)
        };
        let (sender, marks) = mpsc::channel();
        block.arriving.replace(Arriving {
            pieces: pieces.iter().rev().cloned().collect(),
            marks: Some(marks),
        });
        let result = thread::scope(|scope| {
            let send_all = move || {
                pieces
                    .iter()
                    .all(|piece| sender.send(copy_and_mark(piece)).is_ok())
            };
            let spawned = thread::Builder::new()
                .name("cuda-upload".into())
                .spawn_scoped(scope, send_all);
            spawned.map_err(|error| Error::Driver(format!("no thread for an upload: {error}")))?;
            let result = work(&block).and_then(|()| block.wait(stream, rows.len()));
            // After an error, this stops the copier.
            block.arriving.take();
            result
        });
        stream.wait_for(&copier).and(result).map(|()| block)
    }

    /// Makes later work on `stream` see the rows before `end`, and their flags. It blocks until their
    /// copies are queued.
    pub fn wait(&self, stream: &Stream, end: usize) -> Result<()> {
        let Arriving { pieces, marks } = &mut *self.arriving.borrow_mut();
        while let Some(piece) = pieces.pop_if(|piece| piece.start < end) {
            let mark = marks.as_ref().and_then(|marks| marks.recv().ok());
            stream.wait_for(&mark.ok_or(Error::Cancelled)??)?;
            self.validate(stream, &piece)?;
        }
        Ok(())
    }

    /// The ends of the pieces that are yet to be waited for: multiples of [`TILE_COLUMNS`], but for the last.
    pub fn awaited_ends(&self) -> Vec<usize> {
        self.arriving
            .borrow()
            .pieces
            .iter()
            .rev()
            .map(|piece| piece.end)
            .collect()
    }

    /// The invalid rows, numbered among all the rows, once the work queued so far is done.
    pub fn invalid_rows(&self) -> Result<Vec<usize>> {
        let mut invalid = Vec::new();
        for part in pieces(0..self.valid.len(), FLAGS) {
            self.valid
                .stream()
                .download_with(&self.valid, part.clone(), |flags| {
                    if flags.contains(&0) {
                        let rows = (self.rows.start + part.start..).zip(flags);
                        invalid.extend(rows.filter_map(|(row, &flag)| (flag == 0).then_some(row)));
                    }
                })?;
        }
        Ok(invalid)
    }

    /// A kernel of `prepare.cu`, for these rows' type.
    pub fn kernel(&self, stream: &Stream, name: &str) -> Result<Kernel> {
        stream.kernel(&self.program, name)
    }

    fn validate(&self, stream: &Stream, rows: &Range<usize>) -> Result<()> {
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

fn halving(rows: usize, row_bytes: usize) -> Vec<Range<usize>> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    while (rows - start) * row_bytes > LAST_PIECE_BYTES && rows - start > 2 * TILE_COLUMNS {
        let end = ((start + rows) / 2).next_multiple_of(TILE_COLUMNS);
        pieces.push(start..end);
        start = end;
    }
    pieces.push(start..rows);
    pieces
}
