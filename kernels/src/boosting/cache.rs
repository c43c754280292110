//! The models that were read last, so that queries do not parse the same text again.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use rayon::prelude::*;
use twox_hash::XxHash3_128;

use super::{Forest, Model};
use crate::Result;

/// A forest takes about twice the memory of its text.
const MOST_TEXT_BYTES: usize = 64 << 20;
const MOST_MODELS: usize = 1_024;

/// The hash and the length of a text.
type Key = (u128, usize);

/// The latest used is last.
static RECENT: Mutex<VecDeque<(Key, Arc<Forest>)>> = Mutex::new(VecDeque::new());

impl Forest {
    pub fn fingerprint(text: &str) -> u128 {
        let parts: Vec<u128> = text
            .as_bytes()
            .par_chunks(1 << 20)
            .map(XxHash3_128::oneshot)
            .collect();
        XxHash3_128::oneshot(bytemuck::cast_slice(&parts))
    }

    /// The forest of a model's text, parsed only if it was not lately.
    pub fn shared(text: &str) -> Result<Arc<Self>> {
        let key = (Self::fingerprint(text), text.len());
        let known = {
            let mut recent = RECENT.lock();
            let place = recent.iter().rposition(|entry| entry.0 == key);
            place.and_then(|place| recent.remove(place))
        };
        let forest = match known {
            Some((_, forest)) => forest,
            None => Arc::new(Self::new(Model::from_text(text)?)),
        };
        let mut recent = RECENT.lock();
        recent.push_back((key, Arc::clone(&forest)));
        let mut bytes: usize = recent.iter().map(|entry| entry.0.1).sum();
        while recent.len() > MOST_MODELS || bytes > MOST_TEXT_BYTES && recent.len() > 1 {
            bytes -= recent.pop_front().map_or(0, |entry| entry.0.1);
        }
        Ok(forest)
    }
}
