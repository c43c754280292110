//! The aggregate over groups that DataFusion numbers.

use std::ops::Range;

use datafusion::arrow::array::{ArrayRef, BooleanArray};
use datafusion::error::Result;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion_cuda_kernels::device::Job;
use datafusion_cuda_kernels::digest::{Collector, States};

use super::call::{Call, state_column, states_in};
use super::input::Input;
use crate::execution::kernel_error;

pub(super) struct DigestGroups {
    pub call: Call,
    job: Job,
    is_grouped: bool,
    groups: usize,
    phase: Phase,
}

enum Phase {
    Collecting(Box<Collector>),
    /// The groups that an emit left over, from `first` on. They stay as states until more rows
    /// come, so that emitting a few at a time costs no more than emitting all.
    Resting {
        states: States,
        first: usize,
    },
}

impl Phase {
    fn empty() -> Self {
        Self::Resting {
            states: States::with_capacity(0, 0),
            first: 0,
        }
    }
}

impl DigestGroups {
    pub fn new(call: Call, job: Job, is_grouped: bool) -> Self {
        Self {
            call,
            job,
            is_grouped,
            groups: usize::from(!is_grouped),
            phase: Phase::empty(),
        }
    }

    /// The states of the groups, which stay.
    pub fn peek(&mut self) -> Result<States> {
        let (states, first) = self.rest()?;
        let copy = states.slice(first..states.groups());
        self.phase = Phase::Resting { states, first };
        Ok(copy)
    }

    /// The results of the groups in `states`.
    pub fn finish(&self, states: &States) -> Result<ArrayRef> {
        self.results(self.resume(states, 0..states.groups())?, states.groups())
    }

    fn results(&self, collector: Collector, groups: usize) -> Result<ArrayRef> {
        self.call.results(
            &collector
                .finish(vec![], groups)
                .map_err(kernel_error)?
                .states,
        )
    }

    fn resume(&self, states: &States, groups: Range<usize>) -> Result<Collector> {
        let mut collector =
            Collector::new(self.call.spec.clone(), self.job.clone(), self.is_grouped, 1);
        let states = (0..).zip(groups.clone().map(|group| states.get(group)));
        collector
            .resume(states, groups.len())
            .map_err(kernel_error)?;
        Ok(collector)
    }

    fn take_collector(&mut self) -> Result<Box<Collector>> {
        match std::mem::replace(&mut self.phase, Phase::empty()) {
            Phase::Collecting(collector) => Ok(collector),
            Phase::Resting { states, first } => {
                self.resume(&states, first..states.groups()).map(Box::new)
            }
        }
    }

    fn collect(
        &mut self,
        groups: usize,
        push: impl FnOnce(&mut Collector) -> Result<()>,
    ) -> Result<()> {
        let mut collector = self.take_collector()?;
        self.groups = groups;
        push(&mut collector)?;
        self.phase = Phase::Collecting(collector);
        Ok(())
    }

    /// Takes all the groups out as states, and says which is the first.
    fn rest(&mut self) -> Result<(States, usize)> {
        match std::mem::replace(&mut self.phase, Phase::empty()) {
            Phase::Resting { states, first } if states.groups() - first == self.groups => {
                Ok((states, first))
            }
            phase => {
                self.phase = phase;
                let states = self.take_collector()?.into_states(self.groups);
                Ok((states.map_err(kernel_error)?, 0))
            }
        }
    }

    fn emit(&mut self, emit_to: EmitTo) -> Result<States> {
        let (states, first) = self.rest()?;
        let count = match emit_to {
            EmitTo::All => self.groups,
            EmitTo::First(count) => count,
        };
        self.groups -= count;
        if first == 0 && self.groups == 0 {
            return Ok(states);
        }
        let (emitted, first) = (states.slice(first..first + count), first + count);
        // Copying the rest once half is gone frees memory at a constant cost for each group.
        self.phase = match 2 * first >= states.groups() {
            true => Phase::Resting {
                states: states.slice(first..states.groups()),
                first: 0,
            },
            false => Phase::Resting { states, first },
        };
        Ok(emitted)
    }
}

impl GroupsAccumulator for DigestGroups {
    fn update_batch(
        &mut self,
        arguments: &[ArrayRef],
        group_indices: &[usize],
        filter: Option<&BooleanArray>,
        groups: usize,
    ) -> Result<()> {
        let input = Input::new(&self.call, arguments, filter)?;
        let ids: Vec<u32> = group_indices.iter().map(|&group| group as u32).collect();
        self.collect(groups, |collector| input.push(collector, &ids, groups))
    }

    fn merge_batch(
        &mut self,
        columns: &[ArrayRef],
        group_indices: &[usize],
        groups: usize,
    ) -> Result<()> {
        let ids = group_indices
            .iter()
            .map(|&group| group as u32)
            .chain(std::iter::repeat(0));
        let states = ids.zip(states_in(&columns[0])?);
        self.collect(groups, |collector| {
            collector.push_states(states, groups).map_err(kernel_error)
        })
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        if emit_to == EmitTo::All {
            let (collector, groups) = (self.take_collector()?, std::mem::take(&mut self.groups));
            return self.results(*collector, groups);
        }
        let states = self.emit(emit_to)?;
        self.finish(&states)
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![state_column(self.emit(emit_to)?)])
    }

    fn convert_to_state(
        &self,
        arguments: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        let input = Input::new(&self.call, arguments, filter)?;
        Ok(vec![state_column(input.into_states(&self.call))])
    }

    fn size(&self) -> usize {
        match &self.phase {
            Phase::Collecting(collector) => collector.size(),
            Phase::Resting { states, .. } => {
                8 * (states.offsets.capacity() + states.words.capacity())
            }
        }
    }
}
