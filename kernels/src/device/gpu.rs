//! The process's one GPU runtime, started on first use.

use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{DriverError, result};
use parking_lot::Mutex;

use super::launch::Modules;
use super::memory::MemoryPool;
use super::pinned::SlabPool;
use super::stream::IdleStreams;
use super::{Budget, Nvrtc};
use crate::{Error, Result};

const OLDEST_CAPABILITY: (u32, u32) = (7, 5);
const OLDEST_DRIVER: u32 = 12;
/// The share of the memory found free that all sessions together may use.
const MEMORY_SHARE: f64 = 0.9;

static RUNTIME: OnceLock<Result<Gpu>> = OnceLock::new();
/// Which of the visible GPUs is the process's, and whether it is too late to choose another.
static ORDINAL: Mutex<(u16, bool)> = Mutex::new((0, false));

/// The process's GPU, with the compiler and the pools that all sessions share.
pub struct Gpu {
    info: GpuInfo,
    nvrtc: Nvrtc,
    budget: Budget,
    context: Handle<sys::CUcontext>,
    pub(super) memory: MemoryPool,
    pub(super) slabs: SlabPool,
    pub(super) idle_streams: IdleStreams,
    pub(super) modules: Modules,
}

#[derive(Debug, Clone)]
pub struct GpuInfo {
    /// Its place among the visible GPUs.
    pub ordinal: u16,
    pub name: String,
    pub compute_capability: (u32, u32),
    /// The newest CUDA version that the driver serves.
    pub driver_version: (u32, u32),
    pub total_memory: usize,
    pub multiprocessors: usize,
    /// The most shared memory that one block can ask for.
    pub shared_memory_per_block: usize,
}

/// A driver object.
#[derive(Clone, Copy)]
pub(super) struct Handle<T>(pub T);

// SAFETY: the driver's handles are opaque, and any thread may use them.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above; the driver locks what it must.
unsafe impl<T> Sync for Handle<T> {}

impl Gpu {
    /// The runtime, or [`Error::Unavailable`]. The first call blocks while the driver starts.
    pub fn get() -> Result<&'static Self> {
        RUNTIME
            .get_or_init(Self::start)
            .as_ref()
            .map_err(Clone::clone)
    }

    /// Chooses among the visible GPUs, counted from 0. A process uses one, so this fails once
    /// [`Self::get`] has tried another.
    pub fn select(ordinal: u16) -> Result<()> {
        match &mut *ORDINAL.lock() {
            (current, true) if *current != ordinal => Err(Error::Invalid(format!(
                "this process has already chosen GPU {current}, and uses only one"
            ))),
            (current, _) => {
                *current = ordinal;
                Ok(())
            }
        }
    }

    /// The runtime, if something has started it.
    pub fn started() -> Option<&'static Self> {
        RUNTIME.get()?.as_ref().ok()
    }

    pub fn info(&self) -> &GpuInfo {
        &self.info
    }

    pub fn nvrtc(&self) -> &Nvrtc {
        &self.nvrtc
    }

    /// The device memory of all sessions together.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// The host memory that is pinned for copies.
    pub fn pinned_bytes(&self) -> usize {
        self.slabs.bytes()
    }

    /// Makes the context current. Threads change between calls, so every entry to the driver does.
    pub(super) fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained for the life of the process.
        Ok(unsafe { result::ctx::set_current(self.context.0) }?)
    }

    fn start() -> Result<Self> {
        // SAFETY: this only loads NVIDIA's library. cudarc would panic later if it were missing.
        if !unsafe { sys::is_culib_present() } {
            return Err(unavailable(
                "the NVIDIA driver (libcuda) was not found",
                "Install the driver for CUDA 12 or later; in a container, pass the GPU in (docker run --gpus all)",
            ));
        }
        let ordinal = {
            let (ordinal, is_fixed) = &mut *ORDINAL.lock();
            *is_fixed = true;
            *ordinal
        };
        let count = result::init().and_then(|()| result::device::get_count());
        let count = count.map_err(driver_failed)?;
        if i32::from(ordinal) >= count {
            return Err(unavailable(
                &format!("there is no GPU {ordinal}, as the process sees only {count}"),
                "Start again with a lower cuda.ordinal; GPUs are counted from 0",
            ));
        }
        let (device, info) = describe(ordinal).map_err(driver_failed)?;
        if info.driver_version.0 < OLDEST_DRIVER {
            return Err(unavailable(
                &format!("the driver serves only CUDA {}", info.driver_version.0),
                "Install the driver for CUDA 12 or later",
            ));
        }
        if info.compute_capability < OLDEST_CAPABILITY {
            let (major, minor) = info.compute_capability;
            return Err(unavailable(
                &format!("{} has compute capability {major}.{minor}", info.name),
                "Choose a GPU of capability 7.5 or later with cuda.ordinal",
            ));
        }
        let nvrtc = Nvrtc::find(info.driver_version.0, info.compute_capability)?;
        Self::open(device, info, nvrtc).map_err(driver_failed)
    }

    fn open(device: sys::CUdevice, info: GpuInfo, nvrtc: Nvrtc) -> Result<Self, DriverError> {
        // SAFETY: `device` came from the driver. The primary context is the one that other
        // libraries in the process use, and we change none of its settings.
        let context = unsafe {
            let context = result::primary_ctx::retain(device)?;
            result::ctx::set_current(context)?;
            context
        };
        let (free, _) = result::mem_get_info()?;
        Ok(Self {
            info,
            nvrtc,
            budget: Budget::default().with_limit(Some((free as f64 * MEMORY_SHARE) as usize)),
            context: Handle(context),
            memory: MemoryPool::new(device)?,
            slabs: SlabPool::default(),
            idle_streams: IdleStreams::default(),
            modules: Modules::default(),
        })
    }
}

fn describe(ordinal: u16) -> Result<(sys::CUdevice, GpuInfo), DriverError> {
    let device = result::device::get(ordinal.into())?;
    // SAFETY: `device` came from the driver.
    let get = |attribute| unsafe { result::device::get_attribute(device, attribute) };
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    let info = GpuInfo {
        ordinal,
        name: result::device::get_name(device)?,
        compute_capability: (
            get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? as u32,
            get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)? as u32,
        ),
        driver_version: (version as u32 / 1000, version as u32 % 1000 / 10),
        // SAFETY: `device` came from the driver.
        total_memory: unsafe { result::device::total_mem(device) }?,
        multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        shared_memory_per_block: get(
            Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
        )? as usize,
    };
    Ok((device, info))
}

fn driver_failed(error: DriverError) -> Error {
    unavailable(
        &Error::from(error).to_string(),
        "Check that nvidia-smi shows a GPU with free memory, and that CUDA_VISIBLE_DEVICES does not hide it",
    )
}

pub(super) fn unavailable(reason: &str, remedy: &str) -> Error {
    Error::Unavailable {
        reason: reason.into(),
        remedy: remedy.into(),
    }
}
