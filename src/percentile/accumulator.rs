//! The aggregate over one group: a query without `GROUP BY`, or a window frame that only grows.

use std::fmt;

use datafusion::arrow::array::ArrayRef;
use datafusion::common::{ScalarValue, internal_err};
use datafusion::error::Result;
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::digest::Retention;

use super::call::{Call, state_column};
use super::groups::DigestGroups;
use super::window::ValueFrame;

/// DataFusion does not say which of the two this is. So it collects in bulk, and turns into a
/// frame if rows come after a result was read.
pub(super) enum DigestAccumulator {
    Bulk { group: DigestGroups, was_read: bool },
    Growing(ValueFrame),
}

impl DigestAccumulator {
    pub fn new(call: Call, job: Job) -> Self {
        Self::Bulk {
            group: DigestGroups::new(call, job, false),
            was_read: false,
        }
    }

    fn prepare_for_rows(&mut self) -> Result<()> {
        if let Self::Bulk {
            group,
            was_read: true,
        } = self
        {
            let mut frame = ValueFrame::new(group.call.clone(), Retention::Recent);
            frame.merge_batch(&[state_column(group.peek()?)])?;
            *self = Self::Growing(frame);
        }
        Ok(())
    }
}

impl Accumulator for DigestAccumulator {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.prepare_for_rows()?;
        match self {
            Self::Bulk { group, .. } => group.update_batch(arguments, &[], None, 1),
            Self::Growing(frame) => frame.update_batch(arguments),
        }
    }

    fn merge_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        match self {
            Self::Bulk { group, .. } => group.merge_batch(columns, &[], 1),
            Self::Growing(frame) => frame.merge_batch(columns),
        }
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        match self {
            Self::Bulk { group, was_read } => {
                *was_read = true;
                let states = group.peek()?;
                ScalarValue::try_from_array(&group.finish(&states)?, 0)
            }
            Self::Growing(frame) => frame.evaluate(),
        }
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        match self {
            Self::Bulk { group, .. } => Ok(vec![ScalarValue::try_from_array(
                &group.state(EmitTo::All)?[0],
                0,
            )?]),
            Self::Growing(_) => internal_err!("a window frame has no partial state"),
        }
    }

    fn size(&self) -> usize {
        size_of_val(self)
            + match self {
                Self::Bulk { group, .. } => group.size(),
                Self::Growing(frame) => frame.size(),
            }
    }
}

impl fmt::Debug for DigestAccumulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DigestAccumulator")
    }
}
