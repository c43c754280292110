//! Numbers the groups so that all partitions agree.
//!
//! An integer key inside a window, chosen from the first batch, is its own id less the window's
//! start, and needs no hashing. Any other key is hashed within the partition, and only on first
//! sight looked up in a dictionary that the partitions share.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::{Array, ArrayRef, Int64Array, UInt32Array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::{cast, take_arrays};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::common::cast::as_int64_array;
use datafusion::error::Result;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupOrdering;
use datafusion_cuda_kernels::primitives::buckets::offsets_within;
use hashbrown::{DefaultHashBuilder, HashTable, hash_table::Entry};
use parking_lot::Mutex;

use super::short_keys::ShortKeys;
use crate::percentile::input::select;

/// Unused ids cost time, so a window longer than this must suit the input's size and be well used.
const SMALL_WINDOW: usize = 1 << 10;
const LARGEST_WINDOW: usize = 1 << 23;
const SHARDS: usize = 64;
/// Filling a memo of keys costs fewer rows than this more than it saves.
const SHORT_KEYS_AFTER: usize = 1 << 15;

/// The numbering that the partitions share.
pub(super) struct Numbering {
    schema: SchemaRef,
    /// Zero if there may be no window.
    largest_window: usize,
    window: OnceLock<Window>,
    /// Absent if there is only one partition.
    dictionary: Option<Dictionary>,
    hashed: AtomicUsize,
}

/// The ids `0..len` stand for the keys from `start` on.
#[derive(Default)]
struct Window {
    start: i64,
    /// Marks the keys of rows that no digest took, whose groups exist all the same.
    is_empty_group: Vec<AtomicBool>,
}

struct Dictionary {
    converter: RowConverter,
    hasher: DefaultHashBuilder,
    shards: Vec<Mutex<Shard>>,
}

#[derive(Default)]
struct Shard {
    /// The hash, the place in `bytes` and the id of each key.
    entries: HashTable<(u64, Range<usize>, u32)>,
    bytes: Vec<u8>,
}

impl Numbering {
    /// `rows` is the expected size of the input. Other aggregates need every key hashed.
    pub fn new(
        schema: SchemaRef,
        partitions: usize,
        rows: usize,
        has_others: bool,
    ) -> Result<Self> {
        let types: Vec<_> = schema
            .fields()
            .iter()
            .map(|field| field.data_type())
            .collect();
        let is_integer = |key: &DataType| {
            key.is_integer() && *key != DataType::UInt64 || *key == DataType::Date32
        };
        let has_window = !has_others && matches!(types[..], [key] if is_integer(key));
        let dictionary = || -> Result<_> {
            Ok(Dictionary {
                converter: RowConverter::new(
                    types
                        .iter()
                        .map(|&key| SortField::new(key.clone()))
                        .collect(),
                )?,
                hasher: DefaultHashBuilder::default(),
                shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            })
        };
        Ok(Self {
            largest_window: if has_window {
                (rows / 4).clamp(SMALL_WINDOW, LARGEST_WINDOW)
            } else {
                0
            },
            window: OnceLock::new(),
            dictionary: (partitions > 1 && !types.is_empty())
                .then(dictionary)
                .transpose()?,
            hashed: AtomicUsize::new(0),
            schema,
        })
    }

    /// One more than the largest id so far.
    pub fn len(&self) -> usize {
        self.window_len() + self.hashed.load(Relaxed)
    }

    pub fn window_len(&self) -> usize {
        self.window
            .get()
            .map_or(0, |window| window.is_empty_group.len())
    }

    /// Notes that the groups of these rows exist, though the rows were dropped.
    pub fn mark(&self, ids: &[u32], rows: &BooleanBuffer) {
        let Some(window) = self.window.get() else {
            return;
        };
        let marks = rows
            .set_indices()
            .filter_map(|row| window.is_empty_group.get(ids[row] as usize));
        // Writing only once keeps the threads from passing the cache line around.
        marks
            .filter(|mark| !mark.load(Relaxed))
            .for_each(|mark| mark.store(true, Relaxed));
    }

    /// The groups among `ids` of the window that exist, and their keys.
    pub fn window_groups(
        &self,
        ids: Range<usize>,
        has_rows: impl Fn(usize) -> bool,
    ) -> Result<Option<Groups>> {
        let Some(window) = self.window.get().filter(|_| !ids.is_empty()) else {
            return Ok(None);
        };
        let ids: Vec<_> = ids
            .filter(|&id| has_rows(id) || window.is_empty_group[id].load(Relaxed))
            .collect();
        let keys = Int64Array::from_iter_values(ids.iter().map(|&id| window.start + id as i64));
        Ok(Some(Groups {
            keys: vec![cast(&keys, self.schema.field(0).data_type())?],
            ids: ids.into_iter().map(|id| Some(id as u32)).collect(),
        }))
    }

    fn choose_window(&self, keys: &dyn Array) -> Window {
        let keys = cast(keys, &DataType::Int64).ok();
        let keys = keys.as_ref().and_then(|keys| as_int64_array(keys).ok());
        let mut keys: Vec<i64> = keys.into_iter().flatten().flatten().collect();
        let (Some(&min), Some(&max)) = (keys.iter().min(), keys.iter().max()) else {
            return Window::default();
        };
        // Later batches reach a little further. The window stays inside Int64.
        let margin = (max.abs_diff(min) / 8) as i64;
        let (start, last) = (min.saturating_sub(margin), max.saturating_add(margin));
        let len = (last.abs_diff(start) as usize).saturating_add(1);
        let mut is_well_used = || {
            let rows = keys.len();
            keys.sort_unstable();
            keys.chunk_by(|a, b| a == b).count() >= (len / 16).min(rows / 4)
        };
        let len = if len <= SMALL_WINDOW || len <= self.largest_window && is_well_used() {
            len
        } else {
            0
        };
        let is_empty_group = (0..len).map(|_| AtomicBool::new(false)).collect();
        Window {
            start,
            is_empty_group,
        }
    }

    fn new_id(&self) -> u32 {
        // A collector refuses more groups than ids can hold.
        (self.window_len() + self.hashed.fetch_add(1, Relaxed)) as u32
    }
}

/// Groups to give out: their keys, and the id of each whose percentiles go with it.
pub(super) struct Groups {
    pub keys: Vec<ArrayRef>,
    pub ids: Vec<Option<u32>>,
}

/// One partition's view of the numbering.
pub(super) struct Keys {
    numbering: Arc<Numbering>,
    hashed: Box<dyn GroupValues>,
    short: Option<ShortKeys>,
    rows_hashed: usize,
    /// For each hashed group: its id, and whether this partition was the first to see it.
    shared_ids: Vec<u32>,
    is_first: Vec<bool>,
    dictionary_bytes: usize,
    /// The id of each row of the last batch.
    pub ids: Vec<u32>,
    /// The partition's own number for each row of the last batch that was hashed.
    pub own_ids: Vec<usize>,
}

impl Keys {
    pub fn new(numbering: Arc<Numbering>) -> Result<Self> {
        Ok(Self {
            hashed: new_group_values(Arc::clone(&numbering.schema), &GroupOrdering::None)?,
            short: None,
            rows_hashed: 0,
            numbering,
            shared_ids: Vec::new(),
            is_first: Vec::new(),
            dictionary_bytes: 0,
            ids: Vec::new(),
            own_ids: Vec::new(),
        })
    }

    pub fn own_groups(&self) -> usize {
        self.shared_ids.len()
    }

    pub fn size(&self) -> usize {
        let short = self.short.as_ref().map_or(0, ShortKeys::size);
        self.hashed.size() + short + 5 * self.shared_ids.capacity() + self.dictionary_bytes
    }

    /// Finds the group of each row.
    pub fn assign(&mut self, keys: &[ArrayRef]) -> Result<()> {
        let numbering = &self.numbering;
        let window = (numbering.largest_window > 0).then(|| {
            numbering
                .window
                .get_or_init(|| numbering.choose_window(&keys[0]))
        });
        let Some(window) = window.filter(|window| !window.is_empty_group.is_empty()) else {
            self.hash(keys)?;
            self.ids.clear();
            self.ids
                .extend(self.own_ids.iter().map(|&own| self.shared_ids[own]));
            return Ok(());
        };
        let (keys, len) = (&keys[0], window.is_empty_group.len() as u32);
        self.ids.resize(keys.len(), 0);
        let all_inside = match keys.data_type() {
            DataType::Int32 | DataType::Date32 => offsets_within(
                &keys.to_data().buffer::<i32>(0)[..keys.len()],
                window.start,
                len,
                &mut self.ids,
            ),
            _ => {
                let keys = cast(keys, &DataType::Int64)?;
                offsets_within(
                    as_int64_array(&keys)?.values(),
                    window.start,
                    len,
                    &mut self.ids,
                )
            }
        };
        if !all_inside || keys.null_count() > 0 {
            let mut outside = BooleanBuffer::collect_bool(keys.len(), |row| self.ids[row] == len);
            if let Some(nulls) = keys.nulls() {
                outside |= &!nulls.inner();
            }
            self.hash(&[select(keys, &outside)?])?;
            for (row, &own) in outside.set_indices().zip(&self.own_ids) {
                self.ids[row] = self.shared_ids[own];
            }
        }
        Ok(())
    }

    /// The hashed groups. Unless `all` have their ids, only those that this partition saw first do.
    pub fn into_groups(mut self, all: bool) -> Result<Option<Groups>> {
        if self.shared_ids.is_empty() {
            return Ok(None);
        }
        let id = |(&id, &is_first): (&u32, &bool)| (all || is_first).then_some(id);
        Ok(Some(Groups {
            keys: self.hashed.emit(EmitTo::All)?,
            ids: self.shared_ids.iter().zip(&self.is_first).map(id).collect(),
        }))
    }

    fn intern(&mut self, keys: &[ArrayRef]) -> Result<()> {
        let before = self.rows_hashed;
        self.rows_hashed += keys[0].len();
        if (before..self.rows_hashed).contains(&SHORT_KEYS_AFTER) {
            self.short = ShortKeys::suiting(keys);
        }
        self.short.take_if(|short| !short.pays());
        match &mut self.short {
            Some(short) => short.intern(&mut *self.hashed, keys, &mut self.own_ids),
            None => self.hashed.intern(keys, &mut self.own_ids),
        }
    }

    fn hash(&mut self, keys: &[ArrayRef]) -> Result<()> {
        self.intern(keys)?;
        let (known, numbering) = (self.shared_ids.len(), &*self.numbering);
        let new = self.hashed.len() - known;
        let Some(dictionary) = numbering.dictionary.as_ref().filter(|_| new > 0) else {
            self.shared_ids.extend((0..new).map(|_| numbering.new_id()));
            self.is_first.resize(known + new, true);
            return Ok(());
        };
        let mut rows = vec![0; new];
        for (row, &own) in self
            .own_ids
            .iter()
            .enumerate()
            .filter(|(_, own)| **own >= known)
        {
            rows[own - known] = row as u32;
        }
        let keys = take_arrays(keys, &UInt32Array::from(rows), None)?;
        for key in &dictionary.converter.convert_columns(&keys)? {
            let (key, hash) = (key.data(), dictionary.hasher.hash_one(key.data()));
            // The table itself uses the lowest and the highest bits.
            let Shard { entries, bytes } =
                &mut *dictionary.shards[(hash >> 40) as usize % SHARDS].lock();
            let entry = entries.entry(
                hash,
                |entry| entry.0 == hash && bytes[entry.1.clone()] == *key,
                |entry| entry.0,
            );
            self.is_first.push(matches!(entry, Entry::Vacant(_)));
            let entry = entry.or_insert_with(|| {
                bytes.extend_from_slice(key);
                self.dictionary_bytes += 2 * (key.len() + size_of::<(u64, Range<usize>, u32)>());
                (
                    hash,
                    bytes.len() - key.len()..bytes.len(),
                    numbering.new_id(),
                )
            });
            self.shared_ids.push(entry.get().2);
        }
        Ok(())
    }
}
