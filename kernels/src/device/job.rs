//! One piece of work: where it may run, what it may use, and what it did.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::gpu::unavailable;
use super::stats::{Counter, Counters, TOTALS};
use super::{Budget, Gpu, Stats, Stream, fault};
use crate::{Error, Result};

/// About what it costs to create a context and load cached kernels.
const START_COST: Duration = Duration::from_millis(300);

/// Where work runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Placement {
    /// On the GPU where that pays, and on the CPU otherwise or if the GPU fails.
    #[default]
    Auto,
    /// On the GPU however small the input; an error if there is none.
    Gpu,
    Cpu,
}

impl FromStr for Placement {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        [Self::Auto, Self::Gpu, Self::Cpu]
            .into_iter()
            .find(|placement| placement.to_string().eq_ignore_ascii_case(text))
            .ok_or_else(|| {
                Error::Invalid(format!(
                    "'{text}' is not a device: use 'auto', 'gpu' or 'cpu'"
                ))
            })
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Gpu => "gpu",
            Self::Cpu => "cpu",
        })
    }
}

/// The context of one piece of work. Clones share their counters and are cancelled together.
#[derive(Debug, Clone)]
pub struct Job(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    placement: Placement,
    budget: Budget,
    cancelled: AtomicBool,
    counters: Counters,
}

impl Job {
    pub fn new(placement: Placement, budget: Budget) -> Self {
        Self(Arc::new(Inner {
            placement,
            budget,
            cancelled: AtomicBool::new(false),
            counters: Counters::new(),
        }))
    }

    /// A job with no cap on memory but the GPU's.
    pub fn on(placement: Placement) -> Self {
        Self::new(placement, Budget::default())
    }

    pub fn placement(&self) -> Placement {
        self.0.placement
    }

    pub fn budget(&self) -> &Budget {
        &self.0.budget
    }

    pub fn stats(&self) -> Stats {
        self.0.counters.read()
    }

    /// Makes the next launch, copy or [`check`](Self::check) fail.
    pub fn cancel(&self) {
        self.0.cancelled.store(true, Relaxed);
    }

    /// Fails once the job is cancelled. Long CPU loops call this now and then.
    pub fn check(&self) -> Result<()> {
        match self.0.cancelled.load(Relaxed) {
            true => Err(Error::Cancelled),
            false => Ok(()),
        }
    }

    /// Does one step on the device that the placement picks, and on the CPU if the GPU fails under
    /// `Auto`. `saving` is as for [`Self::place`].
    pub fn run<T>(
        &self,
        saving: Duration,
        on_gpu: impl FnOnce(&Stream) -> Result<T>,
        on_cpu: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if let Some(stream) = self.place(saving)? {
            match on_gpu(&stream) {
                Ok(result) => return Ok(result),
                Err(error) => self.fall_back(error)?,
            }
        }
        on_cpu()
    }

    /// A stream if the work belongs on the GPU. This may start the GPU, which blocks.
    ///
    /// `saving` estimates how much sooner a started GPU would finish than the CPU, and is zero if
    /// it would not. `Auto` starts the GPU once the savings forgone add up to the cost of starting,
    /// so a short-lived process with little work never pays it.
    pub fn place(&self, saving: Duration) -> Result<Option<Stream>> {
        static FORGONE_MICROS: AtomicU64 = AtomicU64::new(0);
        self.check()?;
        let saving = if fault::is_armed() {
            START_COST
        } else {
            saving
        };
        match self.placement() {
            Placement::Cpu => Ok(None),
            Placement::Gpu => self.working_stream().map(Some),
            Placement::Auto if saving.is_zero() => Ok(None),
            Placement::Auto => {
                let micros = saving.min(START_COST).as_micros() as u64;
                let forgone = FORGONE_MICROS.fetch_add(micros, Relaxed) + micros;
                let pays = Gpu::started().is_some() || Duration::from_micros(forgone) >= START_COST;
                if !pays || Gpu::get().is_err() {
                    return Ok(None);
                }
                self.working_stream()
                    .map(Some)
                    .or_else(|error| self.fall_back(error).map(|()| None))
            }
        }
    }

    /// Passes `error` on, unless it is the GPU's fault and the CPU may take over.
    pub fn fall_back(&self, error: Error) -> Result<()> {
        if self.placement() == Placement::Gpu || !error.is_device_fault() {
            return Err(error);
        }
        self.count_fallback();
        Ok(())
    }

    /// The result, or none if the work is to go on some other way. This is for work that cannot be
    /// split to fit the device, so lack of memory does not end it under any placement.
    pub(crate) fn or_cpu<T>(&self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Ok(value) => return Ok(Some(value)),
            Err(Error::OutOfMemory { .. }) => self.count_fallback(),
            Err(error) => self.fall_back(error)?,
        }
        Ok(None)
    }

    /// Records that the CPU took over a step that was meant for the GPU.
    pub fn count_fallback(&self) {
        self.count(Counter::Fallbacks, 1);
    }

    /// Records that another job's launch did this one's work too.
    pub(crate) fn count_shared_launch(&self) {
        self.0.counters.add(Counter::Launches, 1);
    }

    /// A new stream, whatever the placement. This may start the GPU, which blocks.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(Gpu::get()?, self.clone())
    }

    /// As [`Self::stream`], but fails if a crashed kernel, ours or another library's, has spoilt the
    /// context. Not every call reports that, and rows that are sent there cannot be had back.
    pub fn working_stream(&self) -> Result<Stream> {
        let stream = self.stream()?;
        stream.is_idle().map_err(|error| {
            let reason = format!("a kernel in this process has crashed: {error}");
            unavailable(&reason, "Start the process again")
        })?;
        Ok(stream)
    }

    pub(super) fn count(&self, counter: Counter, amount: usize) {
        self.0.counters.add(counter, amount);
        TOTALS.add(counter, amount);
    }
}
