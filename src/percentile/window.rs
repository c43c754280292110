//! The aggregates that keep their rows: window frames, and `DISTINCT`.

use std::collections::{BTreeMap, btree_map};
use std::fmt;

use datafusion::arrow::array::ArrayRef;
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::Accumulator;
use datafusion_cuda_kernels::digest::{Digest, Frame, Retention, State, States};

use super::call::{Call, Kind, state_scalar, states_in};
use super::input::{Content, Input};
use crate::execution::kernel_error;

pub(super) fn frame_accumulator(call: Call, retention: Retention) -> Box<dyn Accumulator> {
    match call.kind {
        Kind::Merge => Box::new(DigestFrame {
            call,
            retention,
            copies: BTreeMap::new(),
            bytes: 0,
        }),
        _ => Box::new(ValueFrame::new(call, retention)),
    }
}

pub(super) struct ValueFrame {
    call: Call,
    frame: Frame,
}

impl ValueFrame {
    pub fn new(call: Call, retention: Retention) -> Self {
        Self {
            frame: Frame::new(call.spec.clone(), retention),
            call,
        }
    }
}

impl Accumulator for ValueFrame {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        match Input::new(&self.call, arguments, None)?.into_content() {
            Content::Values(values) => self.frame.insert(values.rows()),
            Content::Digests(digests) => digests
                .into_iter()
                .try_for_each(|digest| self.frame.insert_digest(digest)),
        }
        .map_err(kernel_error)
    }

    fn retract_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        if let Content::Values(values) = Input::new(&self.call, arguments, None)?.into_content() {
            self.frame.remove(values.rows());
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        states_in(&columns[0])?
            .try_for_each(|state| self.frame.insert_state(state).map_err(kernel_error))
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        self.call
            .result(&self.frame.result().map_err(kernel_error)?)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(state_scalar(self.frame.distinct_state()))
    }

    fn size(&self) -> usize {
        size_of_val(self) + self.frame.size()
    }
}

impl fmt::Debug for ValueFrame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ValueFrame").field(&self.call).finish()
    }
}

/// `tdigest_merge` over digests that are kept whole.
#[derive(Debug)]
struct DigestFrame {
    call: Call,
    retention: Retention,
    copies: BTreeMap<Digest, usize>,
    bytes: usize,
}

impl DigestFrame {
    fn digests(&self, arguments: &[ArrayRef]) -> Result<Vec<Digest>> {
        Ok(
            match Input::new(&self.call, arguments, None)?.into_content() {
                Content::Digests(digests) => digests,
                Content::Values(_) => Vec::new(),
            },
        )
    }

    fn insert(&mut self, digests: Vec<Digest>) {
        for digest in digests {
            let copies = self.copies.entry(digest).or_insert_with_key(|digest| {
                self.bytes += digest.heap_bytes();
                0
            });
            *copies += 1;
        }
    }
}

impl Accumulator for DigestFrame {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.digests(arguments).map(|digests| self.insert(digests))
    }

    fn retract_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        for digest in self.digests(arguments)? {
            if let btree_map::Entry::Occupied(mut entry) = self.copies.entry(digest) {
                *entry.get_mut() -= 1;
                if *entry.get() == 0 {
                    self.bytes -= entry.remove_entry().0.heap_bytes();
                }
            }
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        for state in states_in(&columns[0])? {
            if let State::Parts { digests, .. } =
                State::parse(self.call.value.domain, state).map_err(kernel_error)?
            {
                self.insert(digests);
            }
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let most = if self.retention == Retention::Distinct {
            1
        } else {
            usize::MAX
        };
        let repeat = |(digest, &copies): (&Digest, &usize)| vec![digest.clone(); copies.min(most)];
        let merged =
            Digest::merge(self.copies.iter().flat_map(repeat).collect()).map_err(kernel_error)?;
        let mut states = States::with_capacity(1, 0);
        states.push_digests(&merged);
        self.call.result(&states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let mut states = States::with_capacity(1, self.bytes / 8);
        states.push_digests(self.copies.keys());
        Ok(state_scalar(states))
    }

    fn size(&self) -> usize {
        size_of_val(self) + self.bytes + self.copies.len() * 2 * size_of::<(Digest, usize)>()
    }
}
