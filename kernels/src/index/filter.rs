//! The rows of a segment that a search may return.

use crate::{Error, Result};

/// A bit for each row.
#[derive(Debug, Clone)]
pub(crate) struct RowSet {
    pub words: Vec<u64>,
    len: usize,
}

impl RowSet {
    pub fn from_flags(flags: &[bool]) -> Self {
        let word = |flags: &[bool]| (flags.iter().rev()).fold(0, |w, &f| w << 1 | u64::from(f));
        Self::new(flags.chunks(64).map(word).collect())
    }

    pub fn all(len: usize) -> Self {
        let mut words = vec![u64::MAX; len / 64];
        words.extend((!len.is_multiple_of(64)).then(|| (1 << (len % 64)) - 1));
        Self { words, len }
    }

    fn new(words: Vec<u64>) -> Self {
        Self {
            len: count_bits(&words),
            words,
        }
    }

    /// Those of these rows, out of `rows`, whose bit is set in `bitmap`.
    pub fn within(&self, bitmap: &[u8], rows: usize) -> Result<Self> {
        let Some(bitmap) = bitmap.get(..rows.div_ceil(8)) else {
            return Err(Error::Invalid(format!(
                "a filter of {} bytes is too short for {rows} rows",
                bitmap.len()
            )));
        };
        let mut words = vec![0u64; self.words.len()];
        bytemuck::cast_slice_mut(&mut words)[..bitmap.len()].copy_from_slice(bitmap);
        (words.iter_mut().zip(&self.words)).for_each(|(word, own)| *word = word.to_le() & own);
        Ok(Self::new(words))
    }

    /// The number of rows in the set.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn contains(&self, row: usize) -> bool {
        self.words[row / 64] >> (row % 64) & 1 == 1
    }

    /// The rows, in order.
    pub fn to_vec(&self) -> Vec<u32> {
        let mut rows = Vec::with_capacity(self.len);
        for (index, &word) in self.words.iter().enumerate() {
            let mut word = word;
            while word != 0 {
                rows.push(64 * index as u32 + word.trailing_zeros());
                word &= word - 1;
            }
        }
        rows
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512vpopcntdq", "x86_64+avx2+popcnt"))]
fn count_bits(words: &[u64]) -> usize {
    words.iter().map(|word| word.count_ones() as usize).sum()
}
