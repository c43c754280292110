//! Rows of 64-bit words, the currency of sorting and grouping.

use std::cmp::Ordering;

use crate::device::{Program, Source};

pub const ROWS_HEADER: (&str, &str) = ("rows.cuh", include_str!("rows.cuh"));

/// The shape of a row: an unsigned key, least significant word first, then a payload.
/// Rows are ordered by key, then by payload.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Layout {
    /// 1, 2 or 4.
    pub key_words: usize,
    /// 0 or 1.
    pub payload_words: usize,
}

/// Evaluates `$body` with `$words` as a constant, so that rows move as whole arrays.
macro_rules! with_row_words {
    ($layout:expr, $words:ident => $body:expr) => {
        with_row_words!($layout.words(), $words => $body; 1 2 3 4 5)
    };
    ($count:expr, $words:ident => $body:expr; $($case:literal)*) => {
        match $count {
            $($case => {
                const $words: usize = $case;
                $body
            })*
            count => unreachable!("rows of {count} words"),
        }
    };
}
pub(crate) use with_row_words;

impl Layout {
    pub const KEY: Self = Self::new(1, 0);

    pub const fn new(key_words: usize, payload_words: usize) -> Self {
        Self {
            key_words,
            payload_words,
        }
    }

    pub const fn words(self) -> usize {
        self.key_words + self.payload_words
    }

    /// `source`, which includes `rows.cuh`, specialised for these rows.
    pub fn program(self, source: &'static Source) -> Program {
        Program::new(source)
            .define("KEY_WORDS", self.key_words)
            .define("PAYLOAD_WORDS", self.payload_words)
    }

    /// Sorts on the CPU.
    pub fn sort(self, rows: &mut [u64]) {
        match (self.key_words, self.payload_words) {
            (1, 0) => rows.sort_unstable(),
            (1, _) => rows.as_chunks_mut().0.sort_unstable_by_key(pair),
            _ => with_row_words!(self, W => {
                rows.as_chunks_mut::<W>().0.sort_unstable_by(|a, b| self.compare(a, b));
            }),
        }
    }

    /// Sorts on the CPU rows that are a few sorted runs already.
    pub fn merge_runs(self, rows: &mut [u64]) {
        match (self.key_words, self.payload_words) {
            (1, 1) => rows.as_chunks_mut().0.sort_by_key(pair),
            _ => self.sort(rows),
        }
    }

    fn compare(self, a: &[u64], b: &[u64]) -> Ordering {
        let (a, b) = (a.split_at(self.key_words), b.split_at(self.key_words));
        let keys = a.0.iter().rev().cmp(b.0.iter().rev());
        keys.then_with(|| a.1.cmp(b.1))
    }
}

fn pair(row: &[u64; 2]) -> u128 {
    u128::from(row[0]) << 64 | u128::from(row[1])
}
