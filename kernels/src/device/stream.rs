//! Ordered queues of GPU work, and waiting for them.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::sys;
use parking_lot::Mutex;

use super::gpu::Handle;
use super::{Budget, Gpu, Job, kept};
use crate::Result;

/// A wait polls for this long, as waking costs more than most copies take. Then it naps.
const SPIN: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(50);

/// A queue of one job's allocations, copies and launches, which run in order. Clones share it.
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    raw: Handle<sys::CUstream>,
    gpu: &'static Gpu,
    job: Job,
}

/// Streams are kept for reuse, as creating one takes longer than a small query.
#[derive(Default)]
pub(super) struct IdleStreams(Mutex<Vec<Handle<sys::CUstream>>>);

impl Stream {
    pub(super) fn new(gpu: &'static Gpu, job: Job) -> Result<Self> {
        gpu.bind()?;
        let idle = gpu.idle_streams.0.lock().pop();
        let raw = match idle {
            Some(raw) => raw,
            None => Handle(result::stream::create(StreamKind::NonBlocking)?),
        };
        Ok(Self(Arc::new(Inner { raw, gpu, job })))
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.0.gpu
    }

    pub fn job(&self) -> &Job {
        &self.0.job
    }

    /// How many more bytes of device memory this job may take just now, counting what would be evicted.
    pub fn available_memory(&self) -> usize {
        let room = |budget: &Budget, account| {
            let held = budget.used().saturating_sub(kept::idle_bytes(account));
            budget.limit().unwrap_or(usize::MAX).saturating_sub(held)
        };
        let own = self.job().budget();
        room(own, Some(own)).min(room(self.gpu().budget(), None))
    }

    /// The part of [`Self::available_memory`] that can be had without evicting anything.
    pub fn free_memory(&self) -> usize {
        let shared = self.gpu().budget().available();
        self.job().budget().available().min(shared)
    }

    /// Makes later work on this stream start after all that `other` holds now. Does not block.
    pub fn wait_for(&self, other: &Stream) -> Result<()> {
        // This ignores cancellation: freeing memory relies on the order.
        self.gpu().bind()?;
        let raw = self.raw();
        if raw == other.raw() {
            return Ok(());
        }
        let event = Event::new()?;
        event.record(other)?;
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both handles are live, and the driver keeps the event while it is awaited.
        Ok(unsafe { result::stream::wait_event(raw, event.0.0, flags) }?)
    }

    /// Blocks until all queued work is done, or the job is cancelled.
    pub fn synchronize(&self) -> Result<()> {
        self.enter()?;
        poll(|| self.job().check().and_then(|()| self.is_idle()))
    }

    /// Whether all queued work is done. The context must be current.
    pub(super) fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        is_done(unsafe { sys::cuStreamQuery(self.raw()) })
    }

    /// The raw stream, ready for a call from this thread, unless the job is cancelled.
    pub(super) fn enter(&self) -> Result<sys::CUstream> {
        self.job().check()?;
        self.gpu().bind()?;
        Ok(self.raw())
    }

    pub(super) fn raw(&self) -> sys::CUstream {
        self.0.raw.0
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.gpu.idle_streams.0.lock().push(self.raw);
    }
}

/// A mark in a stream. The context must be current when it is used.
pub(super) struct Event(Handle<sys::CUevent>);

impl Event {
    pub(super) fn new() -> Result<Self> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
        Ok(Self(Handle(result::event::create(flags)?)))
    }

    pub(super) fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are live.
        Ok(unsafe { result::event::record(self.0.0, stream.raw()) }?)
    }

    /// Blocks until the stream has passed the mark. Returns at once if there is none.
    pub(super) fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        poll(|| is_done(unsafe { sys::cuEventQuery(self.0.0) }))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live, and is not used again.
        unsafe { result::event::destroy(self.0.0) }.ok();
    }
}

fn is_done(status: sys::CUresult) -> Result<bool> {
    match status {
        sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        _ => Ok(status.result().map(|()| true)?),
    }
}

fn poll(mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !done()? {
        match start.elapsed() < SPIN {
            true => thread::yield_now(),
            false => thread::sleep(NAP),
        }
    }
    Ok(())
}
