//! The pool of pinned host slabs that every copy goes through.

use std::slice;

use bytemuck::Pod;
use cudarc::driver::result;
use parking_lot::Mutex;

use super::Stream;
use super::fault::{self, Call};
use super::gpu::Handle;
use super::stream::Event;
use crate::Result;

/// Threads take turns in the driver for each copy, so smaller slabs leave the bus waiting.
pub(super) const SLAB_BYTES: usize = 2 << 20;
/// Pinning is slow, so the pool grows by this many slabs at a time, and never shrinks.
const GROWTH: usize = 4;
const MOST_BYTES: usize = 512_000_000;

#[derive(Default)]
pub(super) struct SlabPool(Mutex<Shelf>);

#[derive(Default)]
struct Shelf {
    idle: Vec<Pinned>,
    bytes: usize,
}

struct Pinned {
    start: Handle<*mut u8>,
    /// Marks the end of the last copy to or from this memory.
    copied: Event,
}

impl SlabPool {
    pub(super) fn bytes(&self) -> usize {
        self.0.lock().bytes
    }

    fn take(&self) -> Result<Option<Pinned>> {
        if fault::check(Call::Pinning).is_err() {
            return Ok(None);
        }
        let mut shelf = self.0.lock();
        let bytes = GROWTH * SLAB_BYTES;
        if shelf.idle.is_empty() && shelf.bytes + bytes <= MOST_BYTES {
            // SAFETY: the memory is zeroed before it is read. With no flags it is cached as usual.
            let Ok(block) = (unsafe { result::malloc_host(bytes, 0) }) else {
                return Ok(None);
            };
            let block = block.cast::<u8>();
            // SAFETY: the block has this many bytes.
            unsafe { block.write_bytes(0, bytes) };
            shelf.bytes += bytes;
            for index in 0..GROWTH {
                shelf.idle.push(Pinned {
                    start: Handle(block.wrapping_add(index * SLAB_BYTES)),
                    copied: Event::new()?,
                });
            }
        }
        Ok(shelf.idle.pop())
    }
}

/// Host memory to copy through. It is pageable, and slower, if no more can be pinned: waiting
/// for a slab could deadlock, as a query holds its slabs between batches.
pub(super) struct Slab {
    pinned: Option<Pinned>,
    pageable: Vec<u128>,
    pool: &'static SlabPool,
    in_flight: bool,
}

impl Slab {
    pub(super) fn new(stream: &Stream) -> Result<Self> {
        stream.enter()?;
        let pool = &stream.gpu().slabs;
        let pinned = pool.take()?;
        let words = if pinned.is_some() { 0 } else { SLAB_BYTES / 16 };
        Ok(Self {
            in_flight: pinned.is_some(),
            pinned,
            pageable: vec![0; words],
            pool,
        })
    }

    /// The memory, once the last copy has finished with it.
    pub(super) fn values<T: Pod>(&mut self, stream: &Stream) -> Result<&mut [T]> {
        let bytes = match &self.pinned {
            Some(pinned) => {
                if self.in_flight {
                    stream.enter()?;
                    pinned.copied.wait()?;
                    self.in_flight = false;
                }
                // SAFETY: this slab alone owns the memory, which is initialised and never freed,
                // and no copy is under way.
                unsafe { slice::from_raw_parts_mut(pinned.start.0, SLAB_BYTES) }
            }
            None => bytemuck::cast_slice_mut(&mut self.pageable),
        };
        let whole = SLAB_BYTES / size_of::<T>() * size_of::<T>();
        Ok(bytemuck::cast_slice_mut(&mut bytes[..whole]))
    }

    /// Notes that a copy was just queued. The driver finishes with pageable memory before it returns.
    pub(super) fn mark_busy(&mut self, stream: &Stream) -> Result<()> {
        if let Some(pinned) = &self.pinned {
            pinned.copied.record(stream)?;
            self.in_flight = true;
        }
        Ok(())
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        self.pool.0.lock().idle.extend(self.pinned.take());
    }
}
