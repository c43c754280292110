//! The rows of a snapshot that are live and pass a filter.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::{Array, BooleanBufferBuilder};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::common::cast::as_boolean_array;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::logical_expr::Volatility;
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion_cuda_kernels::device::Job;
use parking_lot::Mutex;
use rayon::prelude::*;

use super::formula::Formula;
use super::snapshot::{Contents, Member};
use crate::execution::kernel_error;

/// Searches tend to repeat a few filters, and evaluating one costs more than a search. Each takes a bit a row.
const REMEMBERED: usize = 16;

pub(crate) struct Selection {
    /// For each member, which rows are selected, unless all are. The offsets are 0.
    pub bitmaps: Vec<Option<BooleanBuffer>>,
    pub rows: usize,
}

/// The last filters of a snapshot, the latest first.
pub(super) type Selections = Mutex<VecDeque<(Formula, Arc<Selection>)>>;

impl Contents {
    pub fn select(&self, job: &Job, filter: Option<&Formula>) -> Result<Arc<Selection>> {
        let Some(filter) = filter else {
            return Ok(Arc::new(Selection {
                bitmaps: self
                    .members
                    .iter()
                    .map(|member| member.live.clone())
                    .collect(),
                rows: self.members.iter().map(|member| member.live_rows).sum(),
            }));
        };
        if let Some(known) = self.recall(filter) {
            return Ok(known);
        }
        let bitmaps = self
            .members
            .iter()
            .map(|member| passing(job, member, filter));
        let bitmaps = bitmaps.collect::<Result<Vec<_>>>()?;
        let selection = Arc::new(Selection {
            rows: bitmaps.iter().map(BooleanBuffer::count_set_bits).sum(),
            bitmaps: bitmaps.into_iter().map(Some).collect(),
        });
        if !filter.expr.exists(|part| Ok(may_vary(part)))? {
            let mut selections = self.selections.lock();
            selections.push_front((filter.clone(), Arc::clone(&selection)));
            selections.truncate(REMEMBERED);
        }
        Ok(selection)
    }

    fn recall(&self, filter: &Formula) -> Option<Arc<Selection>> {
        let mut selections = self.selections.lock();
        let is_same =
            |(known, _): &(Formula, _)| known.reads == filter.reads && *known.expr == *filter.expr;
        let place = selections.iter().position(is_same)?;
        selections.make_contiguous()[..=place].rotate_right(1);
        Some(Arc::clone(&selections[0].1))
    }
}

/// Whether an equal expression may give other values in another statement.
fn may_vary(part: &Arc<dyn PhysicalExpr>) -> bool {
    let function = part.downcast_ref::<ScalarFunctionExpr>();
    part.is::<ScalarSubqueryExpr>()
        || part.is_volatile_node()
        || function.is_some_and(|call| call.fun().signature().volatility != Volatility::Immutable)
}

fn passing(job: &Job, member: &Member, filter: &Formula) -> Result<BooleanBuffer> {
    let test = |(batch, _, live): (_, _, Option<_>)| {
        job.check().map_err(kernel_error)?;
        let verdicts = filter.over(batch, live.as_ref())?;
        let verdicts = as_boolean_array(&verdicts)?;
        Ok(match verdicts.nulls() {
            Some(known) => verdicts.values() & known.inner(),
            None => verdicts.values().clone(),
        })
    };
    let batches = Vec::from_iter(member.batches()).into_par_iter();
    let mut bits = BooleanBufferBuilder::new(member.part.len());
    for verdicts in batches.map(test).collect::<Result<Vec<_>>>()? {
        bits.append_buffer(&verdicts);
    }
    Ok(bits.finish())
}
