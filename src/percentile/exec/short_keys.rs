//! A memo in front of DataFusion's hashing of group keys.
//!
//! Most keys are a few short strings or numbers, and recur. Packed into a fixed number of words, a key is
//! hashed and compared in registers. DataFusion still numbers each new key, and those that do not pack.

use std::hash::{Hash, Hasher};

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, ByteView, GenericStringArray, MAX_INLINE_VIEW_LEN, OffsetSizeTrait,
    UInt32Array,
};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::take_arrays;
use datafusion::arrow::datatypes::DataType;
use datafusion::error::Result;
use datafusion::physical_plan::aggregates::group_values::GroupValues;
use hashbrown::HashMap;

/// DataFusion is as quick with longer keys.
const MOST_WORDS: usize = 4;
/// A larger memo would not stay in the cache.
const MOST_KEYS: usize = 1 << 17;
/// The memo is given up once it has missed this many rows more than it has found.
const MOST_ARREARS: usize = 2 * MOST_KEYS;
const UNKNOWN: usize = usize::MAX;

/// Calls a function with a number of words as its constant.
macro_rules! with_words {
    ($words:expr, $function:ident $arguments:tt) => {
        match $words {
            1 => $function::<1> $arguments,
            2 => $function::<2> $arguments,
            3 => $function::<3> $arguments,
            _ => $function::<MOST_WORDS> $arguments,
        }
    };
}

pub(super) struct ShortKeys {
    slots: Vec<Slot>,
    memo: Box<dyn Memo>,
    arrears: usize,
    /// The last batch, row by row.
    packed: Vec<u64>,
}

/// One column's words in each row. Text ends in a byte that holds its length.
#[derive(Clone, Copy)]
struct Slot {
    first: usize,
    words: usize,
    is_text: bool,
}

impl ShortKeys {
    /// A memo for keys as long as these, unless DataFusion is as quick without one.
    pub fn suiting(keys: &[ArrayRef]) -> Option<Self> {
        if matches!(keys, [key] if key.data_type().is_primitive()) {
            return None;
        }
        let (mut slots, mut first) = (Vec::new(), 0);
        for key in keys {
            let slot = Slot::suiting(key, first)?;
            first += slot.words;
            slots.push(slot);
        }
        (first <= MOST_WORDS).then(|| Self {
            slots,
            memo: with_words!(first, new_memo()),
            arrears: 0,
            packed: Vec::new(),
        })
    }

    pub fn pays(&self) -> bool {
        self.arrears < MOST_ARREARS
    }

    pub fn size(&self) -> usize {
        self.memo.size() + 8 * self.packed.capacity()
    }

    /// Does what `groups.intern` would.
    pub fn intern(
        &mut self,
        groups: &mut dyn GroupValues,
        keys: &[ArrayRef],
        ids: &mut Vec<usize>,
    ) -> Result<()> {
        let (len, mut nulls) = (keys[0].len(), None);
        let stride: usize = self.slots.iter().map(|slot| slot.words).sum();
        self.packed.resize(len * stride, 0);
        for (key, &slot) in keys.iter().zip(&self.slots) {
            with_words!(slot.words, pack(key, slot, &mut self.packed, stride));
            nulls = NullBuffer::union(nulls.as_ref(), key.logical_nulls().as_ref());
        }
        let are_known = self.memo.find(&self.packed, ids);
        if let Some(nulls) = &nulls {
            (!nulls.inner())
                .set_indices()
                .for_each(|row| ids[row] = UNKNOWN);
        } else if are_known {
            self.arrears = self.arrears.saturating_sub(len);
            return Ok(());
        }

        let missed = (0..len as u32).filter(|&row| ids[row as usize] == UNKNOWN);
        let (missed, mut found) = (UInt32Array::from(Vec::from_iter(missed)), Vec::new());
        self.arrears = (self.arrears + missed.len()).saturating_sub(len - missed.len());
        groups.intern(&take_arrays(keys, &missed, None)?, &mut found)?;
        for (row, id) in missed.values().iter().map(|&row| row as usize).zip(found) {
            let key = &self.packed[row * stride..];
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row))
                && self.slots.iter().all(|slot| slot.is_whole(key))
            {
                self.memo.note(key, id);
            }
            ids[row] = id;
        }
        Ok(())
    }
}

impl Slot {
    /// A slot that all but a few of a column's values fit.
    fn suiting(column: &dyn Array, first: usize) -> Option<Self> {
        let values = (column.as_any_dictionary_opt()).map_or(column, |column| column.values());
        let is_text = values.data_type().is_string();
        let mut lengths: Vec<usize> = match values.data_type() {
            DataType::Utf8 => values.as_string::<i32>().offsets().lengths().collect(),
            DataType::LargeUtf8 => values.as_string::<i64>().offsets().lengths().collect(),
            DataType::Utf8View => {
                (values.as_string_view().lengths().map(|len| len as usize)).collect()
            }
            other => vec![other.primitive_width()?],
        };
        let usual = (!lengths.is_empty()).then_some(lengths.len() * 15 / 16)?;
        let bytes = *lengths.select_nth_unstable(usual).1 + usize::from(is_text);
        Some(Self {
            first,
            words: bytes.div_ceil(8),
            is_text,
        })
    }

    /// Whether the slot holds all of its value. One that does not equals none that does.
    fn is_whole(self, key: &[u64]) -> bool {
        !self.is_text || key[self.first + self.words - 1] >> 56 < 8 * self.words as u64
    }
}

/// Fills a slot of `W` words in each of the `packed` rows. What a NULL leaves there is ignored.
fn pack<const W: usize>(column: &dyn Array, slot: Slot, packed: &mut [u64], stride: usize) {
    let rows = packed.chunks_exact_mut(stride);
    let slots = rows.filter_map(|row| row[slot.first..].first_chunk_mut::<W>());
    let Some(column) = column.as_any_dictionary_opt() else {
        return pack_values(column, 0..column.len(), slots);
    };
    if !column.values().is_empty() {
        pack_values(column.values(), column.normalized_keys().into_iter(), slots);
    }
}

#[inline(never)]
fn pack_values<'a, const W: usize>(
    values: &dyn Array,
    rows: impl Iterator<Item = usize>,
    slots: impl Iterator<Item = &'a mut [u64; W]>,
) {
    let each = slots.zip(rows);
    if let Some(texts) = values.as_string_opt::<i32>() {
        each.for_each(|(slot, row)| *slot = text_at(texts, row));
    } else if let Some(texts) = values.as_string_opt::<i64>() {
        each.for_each(|(slot, row)| *slot = text_at(texts, row));
    } else if let Some(texts) = values.as_string_view_opt() {
        let (views, buffers) = (&texts.views()[..], texts.data_buffers());
        each.for_each(|(slot, row)| {
            let view = ByteView::from(views[row]);
            let bytes = match view.length <= MAX_INLINE_VIEW_LEN {
                true => &bytemuck::cast_slice(&views[row..])[size_of::<u32>()..],
                false => &buffers[view.buffer_index as usize][view.offset as usize..],
            };
            *slot = text(bytes, view.length as usize);
        });
    } else if let Some(size) = values.data_type().primitive_width() {
        let data = values.to_data();
        let bytes = &data.buffers()[0][data.offset() * size..];
        each.for_each(|(slot, row)| *slot = words(&bytes[row * size..], size));
    }
}

#[inline(always)]
fn text_at<O: OffsetSizeTrait, const W: usize>(
    texts: &GenericStringArray<O>,
    row: usize,
) -> [u64; W] {
    let ends = &texts.value_offsets()[row..][..2];
    text(
        &texts.value_data()[ends[0].as_usize()..],
        (ends[1] - ends[0]).as_usize(),
    )
}

#[inline(always)]
fn text<const W: usize>(bytes: &[u8], len: usize) -> [u64; W] {
    let mut words = words(bytes, len.min(8 * W - 1));
    words[W - 1] |= (len.min(8 * W) as u64) << 56;
    words
}

/// The first `len` bytes, padded with zeros. Reading past them and masking takes no branch on their number.
#[inline(always)]
fn words<const W: usize>(bytes: &[u8], len: usize) -> [u64; W] {
    static MASKS: [[u8; 8 * MOST_WORDS]; 2] = [[u8::MAX; _], [0; _]];
    let read = |bytes: &[u8]| {
        Some(
            bytes
                .as_chunks()
                .0
                .first_chunk::<W>()?
                .map(u64::from_le_bytes),
        )
    };
    match read(bytes).zip(read(&MASKS.as_flattened()[8 * MOST_WORDS - len..])) {
        Some((words, masks)) => std::array::from_fn(|word| words[word] & masks[word]),
        None => last_words(&bytes[..len]),
    }
}

#[cold]
fn last_words<const W: usize>(bytes: &[u8]) -> [u64; W] {
    let mut padded = [[0; 8]; W];
    padded.as_flattened_mut()[..bytes.len()].copy_from_slice(bytes);
    padded.map(u64::from_le_bytes)
}

trait Memo: Send {
    /// Writes the id of each row, or [`UNKNOWN`]. Says whether it knew all.
    fn find(&self, packed: &[u64], ids: &mut Vec<usize>) -> bool;
    /// Remembers the key that `packed` starts with.
    fn note(&mut self, packed: &[u64], id: usize);
    fn size(&self) -> usize;
}

/// Hashed word by word, where an array would be hashed as bytes of any length.
#[derive(PartialEq, Eq)]
struct Packed<const W: usize>([u64; W]);

impl<const W: usize> Hash for Packed<W> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.iter().for_each(|&word| state.write_u64(word));
    }
}

fn new_memo<const W: usize>() -> Box<dyn Memo> {
    Box::new(HashMap::<Packed<W>, usize>::new())
}

impl<const W: usize> Memo for HashMap<Packed<W>, usize> {
    fn find(&self, packed: &[u64], ids: &mut Vec<usize>) -> bool {
        let (keys, mut are_known) = (packed.as_chunks().0, true);
        ids.resize(keys.len(), UNKNOWN);
        for (id, &key) in ids.iter_mut().zip(keys) {
            *id = self.get(&Packed(key)).copied().unwrap_or(UNKNOWN);
            are_known &= *id != UNKNOWN;
        }
        are_known
    }

    fn note(&mut self, packed: &[u64], id: usize) {
        if let Some(&key) = packed.first_chunk().filter(|_| self.len() < MOST_KEYS) {
            self.insert(Packed(key), id);
        }
    }

    fn size(&self) -> usize {
        self.allocation_size()
    }
}
