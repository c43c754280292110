//! Device memory: typed buffers from a pool of our own.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{mem, thread};

use bytemuck::Pod;
use cudarc::driver::{DriverError, result, sys};

use super::budget::Charge;
use super::fault::{self, Call};
use super::gpu::Handle;
use super::{Budget, Gpu, Stream, kept};
use crate::{Error, Result};

/// Freed memory goes back to the driver once nothing has been allocated for this long.
const KEEP_FREED: Duration = Duration::from_secs(10);

/// Device memory for `len` values, freed in the order of the stream that owns it.
///
/// Work on another stream must be ordered before the drop, with [`Stream::wait_for`], or the
/// buffer moved there with [`Buffer::move_to`].
pub struct Buffer<T> {
    address: u64,
    len: usize,
    stream: Stream,
    _charges: [Charge; 2],
    _values: PhantomData<T>,
}

/// The address of a value on the device, for passing to a kernel.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, Default, Pod, bytemuck::Zeroable)]
pub struct DevicePtr(pub u64);

impl Stream {
    /// A buffer whose contents are undefined.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let raw = self.enter()?;
        let bytes = len.saturating_mul(size_of::<T>());
        let (own, gpu) = (self.job().budget(), self.gpu());
        let charges = [
            evicting(Some(own), || own.charge(bytes, "cuda.memory_limit"))?,
            evicting(None, || gpu.budget().charge(bytes, "the GPU"))?,
        ];
        Ok(Buffer {
            address: evicting(None, || gpu.memory.alloc(bytes, raw))?,
            len,
            stream: self.clone(),
            _charges: charges,
            _values: PhantomData,
        })
    }

    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let buffer = self.alloc(len)?;
        self.fill_bytes(&buffer, 0)?;
        Ok(buffer)
    }

    /// Zeroes the first `len` values of `buffer`.
    pub fn zero_first<T: Pod>(&self, buffer: &Buffer<T>, len: usize) -> Result<()> {
        let (raw, bytes) = (self.enter()?, (buffer.at(len).0 - buffer.address) as usize);
        // SAFETY: `at` checked the range.
        Ok(unsafe { result::memset_d8_async(buffer.address, 0, bytes, raw) }?)
    }

    /// Sets every byte of `buffer`.
    pub fn fill_bytes<T: Pod>(&self, buffer: &Buffer<T>, byte: u8) -> Result<()> {
        let raw = self.enter()?;
        // SAFETY: the range is the buffer's own.
        Ok(unsafe { result::memset_d8_async(buffer.address, byte, buffer.bytes(), raw) }?)
    }
}

/// Tries `take` again for as long as it is refused and something that is kept in `budget` can give way.
fn evicting<T>(budget: Option<&Budget>, take: impl Fn() -> Result<T>) -> Result<T> {
    loop {
        match take() {
            Err(Error::OutOfMemory { .. }) if kept::evict_one(budget) => {}
            result => return result,
        }
    }
}

impl<T> Buffer<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// The address of the value at `index`, which may be one past the end.
    pub fn at(&self, index: usize) -> DevicePtr {
        assert!(index <= self.len, "index {index} of {}", self.len);
        DevicePtr(self.address + (index * size_of::<T>()) as u64)
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub(super) fn start(&self) -> &u64 {
        &self.address
    }

    /// Forgets the values past `len`. Their memory is held until the drop.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Hands the buffer to `stream`, whose later work will see all that was queued for it.
    pub fn move_to(&mut self, stream: &Stream) -> Result<()> {
        stream.wait_for(&self.stream)?;
        self.stream = stream.clone();
        Ok(())
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        if self.stream.gpu().bind().is_ok() {
            // SAFETY: the address came from the pool, and is not used again.
            unsafe { result::free_async(self.address, self.stream.raw()) }.ok();
        }
    }
}

/// A pool apart from the driver's default one, which other libraries in the process may use.
pub(super) struct MemoryPool {
    raw: Handle<sys::CUmemoryPool>,
    recently_used: AtomicBool,
}

impl MemoryPool {
    pub(super) fn new(device: sys::CUdevice) -> Result<Self, DriverError> {
        let mut keep = u64::MAX;
        // SAFETY: zero is the default of every property, and the attribute is a 64-bit integer.
        let raw = unsafe {
            let mut properties: sys::CUmemPoolProps = mem::zeroed();
            properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            properties.location.id = device;
            let raw = result::mem_pool::create(&properties)?;
            let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            result::mem_pool::set_attribute(raw, threshold, (&raw mut keep).cast())?;
            raw
        };
        // Without this thread freed memory is merely kept for longer.
        let trimmer = thread::Builder::new().name("cuda-trim".into());
        trimmer.spawn(trim_when_idle).ok();
        Ok(Self {
            raw: Handle(raw),
            recently_used: AtomicBool::new(false),
        })
    }

    fn alloc(&self, bytes: usize, stream: sys::CUstream) -> Result<u64> {
        fault::check(Call::Allocation)?;
        self.recently_used.store(true, Relaxed);
        // SAFETY: the pool and the stream are live.
        match unsafe { result::mem_pool::alloc_async(self.raw.0, bytes.max(1), stream) } {
            Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => Err(Error::OutOfMemory {
                requested: bytes,
                available: result::mem_get_info()?.0,
                limit: "the GPU",
            }),
            address => Ok(address?),
        }
    }
}

fn trim_when_idle() {
    loop {
        thread::sleep(KEEP_FREED);
        let Some(gpu) = Gpu::started() else { continue };
        if !gpu.memory.recently_used.swap(false, Relaxed) && gpu.bind().is_ok() {
            // SAFETY: the pool is live, and trimming leaves memory in use alone.
            unsafe { result::mem_pool::trim_to(gpu.memory.raw.0, 0) }.ok();
        }
    }
}
