//! Sorted rows that can be added, removed and found by rank: a list of short sorted blocks.

use super::domain::Key;

/// A full block splits in two. Shifting half of one costs about as much as a search. In a large set blocks
/// grow with its square root, as a row is found by walking them.
const BLOCK: usize = 128;

#[derive(Clone, Copy)]
pub(super) struct Item {
    pub key: Key,
    pub weight: u64,
    copies: u64,
}

struct Block {
    items: Vec<Item>,
    rows: u64,
}

pub(super) struct Multiset {
    blocks: Vec<Block>,
    /// Copies of a row count once.
    is_distinct: bool,
    len: usize,
    rows: u64,
}

impl Multiset {
    pub(super) fn new(is_distinct: bool) -> Self {
        Self {
            blocks: Vec::new(),
            is_distinct,
            len: 0,
            rows: 0,
        }
    }

    /// The number of different items.
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The number of rows, with their weights.
    pub(super) fn rows(&self) -> u64 {
        self.rows
    }

    pub(super) fn heap_bytes(&self) -> usize {
        // Blocks are at least half full when they are made.
        2 * self.len * size_of::<Item>() + self.blocks.capacity() * size_of::<Block>()
    }

    pub(super) fn insert(&mut self, key: Key, weight: u64) {
        if self.blocks.is_empty() {
            self.blocks.push(Block {
                items: Vec::new(),
                rows: 0,
            });
        }
        let (index, place) = self.find(key, weight);
        let block = &mut self.blocks[index];
        match place {
            Ok(at) => block.items[at].copies += 1,
            Err(at) => block.items.insert(
                at,
                Item {
                    key,
                    weight,
                    copies: 1,
                },
            ),
        }
        self.len += usize::from(place.is_err());
        if place.is_err() || !self.is_distinct {
            block.rows += weight;
            self.rows += weight;
        }
        if block.items.len() >= BLOCK.max(self.len.isqrt()) {
            let items = block.items.split_off(block.items.len() / 2);
            let rows = items.iter().map(|item| self.rows_of(item)).sum();
            self.blocks[index].rows -= rows;
            self.blocks.insert(index + 1, Block { items, rows });
        }
    }

    pub(super) fn remove(&mut self, key: Key, weight: u64) {
        if self.blocks.is_empty() {
            return;
        }
        let (index, Ok(at)) = self.find(key, weight) else {
            return;
        };
        let block = &mut self.blocks[index];
        block.items[at].copies -= 1;
        let is_gone = block.items[at].copies == 0;
        if is_gone || !self.is_distinct {
            block.rows -= weight;
            self.rows -= weight;
        }
        if is_gone {
            block.items.remove(at);
            self.len -= 1;
        }
        if block.items.is_empty() {
            self.blocks.remove(index);
        }
    }

    /// The key of the row with this many before it.
    pub(super) fn key_at(&self, mut rank: u64) -> Key {
        let mut holds = |rows: u64| rank.checked_sub(rows).map(|rest| rank = rest).is_none();
        let block = self.blocks.iter().find(|block| holds(block.rows));
        let mut items = block.into_iter().flat_map(|block| &block.items);
        items
            .find(|item| holds(self.rows_of(item)))
            .map_or(Key::MAX, |item| item.key)
    }

    pub(super) fn items(&self) -> impl Iterator<Item = &Item> {
        self.blocks.iter().flat_map(|block| &block.items)
    }

    pub(super) fn rows_of(&self, item: &Item) -> u64 {
        item.weight * if self.is_distinct { 1 } else { item.copies }
    }

    /// The block that holds or should hold an item, and the place in it.
    fn find(&self, key: Key, weight: u64) -> (usize, Result<usize, usize>) {
        let order = |item: &Item| (item.key, item.weight).cmp(&(key, weight));
        let index = self.blocks[1..].partition_point(|block| order(&block.items[0]).is_le());
        (index, self.blocks[index].items.binary_search_by(order))
    }
}
