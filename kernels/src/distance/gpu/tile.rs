//! The host's side of `tile.cuh`: the arithmetic that a tile uses, and its operands.

use bytemuck::{Pod, Zeroable};

use super::{BLOCK, DeviceRows, source};
use crate::Result;
use crate::device::{Buffer, DevicePtr, Launch, Program, Source, Stream};
use crate::distance::Metric;
use crate::distance::metric::{Rescale, Word};
use crate::vectors::Element;

static SOURCE: Source = source("distance_words", include_str!("tile.cu"));

/// The bytes of each row that are in shared memory at a time.
const SLICE_BYTES: usize = 64;
/// A sum of n floats can be off by n·2⁻²⁴, which reaches 1e-4 just past this.
const MOST_FLOAT_TERMS: f64 = 1536.0;
/// Up to this order, multiplying is faster than a logarithm and an exponential.
const MOST_WHOLE_ORDER: f64 = 8.0;

/// How tiles compute one metric on vectors of one length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TileFormat {
    metric: Metric,
    dim: usize,
    word: Word,
}

impl TileFormat {
    /// The rows and columns of a tile.
    pub const TILE: usize = 128;
    /// The threads of a block that calls `distance_tile`.
    pub const THREADS: usize = 256;

    /// The format for operands whose values have the types `elements`.
    pub fn new(metric: Metric, dim: usize, elements: [Element; 2]) -> Self {
        let metric = metric.simplest();
        // Vectors that are normalised are rounded whatever their type.
        let rounded = metric.definition().rescale == Rescale::Apart;
        let short = dim as f64 <= MOST_FLOAT_TERMS * metric.p().map_or(1.0, |p| p.min(1.0));
        let word = match metric.definition().word {
            Word::Value
                if !(short && (rounded || elements.iter().all(|element| element.fits_f32()))) =>
            {
                Word::Double
            }
            word => word,
        };
        Self { metric, dim, word }
    }

    /// Defines `METRIC` and `WORD`, the template arguments of `distance_tile`, and its constants.
    pub fn specialise(self, program: Program) -> Program {
        let whole = self
            .metric
            .p()
            .filter(|p| p.fract() == 0.0 && *p <= MOST_WHOLE_ORDER);
        let word = match self.word {
            Word::Value => "float",
            Word::Double => "double",
            Word::Packed(_) => "u32",
        };
        program
            .define("METRIC", self.metric.cuda_type())
            .define("WORD", word)
            .define("WHOLE_ORDER", whole.unwrap_or(0.0))
            .define("DISTANCE_TILE", Self::TILE)
            .define("DISTANCE_THREADS", Self::THREADS)
            .define("DISTANCE_SLICE_BYTES", SLICE_BYTES)
    }

    /// The device memory that one prepared row takes.
    pub fn row_bytes(self) -> usize {
        let words = match self.word {
            Word::Packed(values) => self.dim.div_ceil(values),
            _ => self.dim,
        };
        (words * self.word_bytes()).next_multiple_of(SLICE_BYTES)
    }

    fn word_bytes(self) -> usize {
        if self.word == Word::Double { 8 } else { 4 }
    }

    pub(super) fn program(self, element: Element) -> Program {
        self.specialise(Program::new(&SOURCE))
            .define("ELEMENT", element.cuda_type())
    }
}

/// Valid vectors as an operand of `distance_tile`, padded to whole tiles.
pub struct TileRows {
    bytes: Buffer<u8>,
    format: TileFormat,
}

/// A [`TileRows`] as a kernel's argument.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TileOperand {
    data: DevicePtr,
    dim: u32,
    words: u32,
}

impl TileRows {
    /// Prepares all of `rows`.
    pub fn new(stream: &Stream, format: TileFormat, rows: &DeviceRows) -> Result<Self> {
        assert_eq!(format.dim, rows.dim());
        // SAFETY: the rows have the format's length, and none is picked.
        unsafe {
            Self::gather(
                stream,
                format,
                rows.start(),
                rows.element(),
                None,
                rows.rows(),
            )
        }
    }

    /// Prepares `rows` rows of `values`: the first ones, or those whose `u32` numbers are at `picks`.
    ///
    /// # Safety
    /// `values` must hold those rows, of the type `element` and the format's length.
    pub unsafe fn gather(
        stream: &Stream,
        format: TileFormat,
        values: DevicePtr,
        element: Element,
        picks: Option<DevicePtr>,
        rows: usize,
    ) -> Result<Self> {
        let padded = rows.next_multiple_of(TileFormat::TILE);
        let prepared = Self {
            bytes: stream.alloc(padded * format.row_bytes())?,
            format,
        };
        let kernel = stream.kernel(&format.program(element), "prepare")?;
        let (picks, rows, to) = (picks.unwrap_or_default(), rows as u32, prepared.operand());
        // SAFETY: the grid has exactly four threads for each padded row; the caller vouches for the rest.
        unsafe {
            stream.launch(
                kernel,
                Launch::covering(4 * padded, BLOCK),
                &[&values, &picks, &rows, &to],
            )
        }?;
        Ok(prepared)
    }

    pub fn format(&self) -> TileFormat {
        self.format
    }

    pub fn operand(&self) -> TileOperand {
        let words = self.format.row_bytes() / self.format.word_bytes();
        TileOperand {
            data: self.bytes.at(0),
            dim: self.format.dim as u32,
            words: words as u32,
        }
    }
}
