//! Loading kernels and launching them.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{result, sys};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::fault::{self, Call};
use super::gpu::Handle;
use super::stats::Counter;
use super::{Buffer, Gpu, Program, Stream, cache};
use crate::{Error, Result};

/// A kernel must opt in to more dynamic shared memory than this, less its static share.
const DEFAULT_SHARED_BYTES: usize = 32 << 10;

/// The programs loaded so far. Each has its own lock, so different ones compile side by side.
#[derive(Default)]
pub(super) struct Modules(Mutex<HashMap<ModuleKey, Arc<Mutex<Option<Module>>>>>);

type ModuleKey = (&'static str, Vec<String>);
type Module = Handle<sys::CUmodule>;

impl Modules {
    fn slot(&self, program: &Program) -> Arc<Mutex<Option<Module>>> {
        let key = (program.name(), program.options.clone());
        Arc::clone(self.0.lock().entry(key).or_default())
    }
}

/// An `extern "C" __global__` function, loaded for good.
#[derive(Clone, Copy)]
pub struct Kernel(Handle<sys::CUfunction>);

/// The size of a grid or a block: `x`, `(x, y)` or `(x, y, z)`.
#[derive(Debug, Clone, Copy)]
pub struct Dims([usize; 3]);

impl From<usize> for Dims {
    fn from(x: usize) -> Self {
        Self([x, 1, 1])
    }
}

impl From<(usize, usize)> for Dims {
    fn from((x, y): (usize, usize)) -> Self {
        Self([x, y, 1])
    }
}

impl From<(usize, usize, usize)> for Dims {
    fn from(sizes: (usize, usize, usize)) -> Self {
        Self(sizes.into())
    }
}

impl Dims {
    fn to_driver(self) -> Result<(u32, u32, u32)> {
        match self.0.map(u32::try_from) {
            [Ok(x), Ok(y), Ok(z)] => Ok((x, y, z)),
            _ => Err(Error::Driver(format!("too large a launch: {:?}", self.0))),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Launch {
    grid: Dims,
    block: Dims,
    shared_bytes: usize,
}

impl Launch {
    pub fn new(grid: impl Into<Dims>, block: impl Into<Dims>) -> Self {
        Self {
            grid: grid.into(),
            block: block.into(),
            shared_bytes: 0,
        }
    }

    /// Enough blocks to give at least `threads` threads.
    pub fn covering(threads: usize, block: usize) -> Self {
        Self::new(threads.div_ceil(block), block)
    }

    /// Sets each block's dynamic shared memory.
    pub fn shared(self, shared_bytes: usize) -> Self {
        Self {
            shared_bytes,
            ..self
        }
    }
}

/// A kernel's argument: plain data, passed by value, or a buffer, passed as a pointer.
pub trait Argument {
    /// Where the argument's bytes are.
    fn address(&self) -> *const c_void;
}

impl<T: Pod> Argument for T {
    fn address(&self) -> *const c_void {
        ptr::from_ref(self).cast()
    }
}

impl<T> Argument for Buffer<T> {
    fn address(&self) -> *const c_void {
        ptr::from_ref(self.start()).cast()
    }
}

impl Gpu {
    /// Whether the program's kernels can be had without waiting for a compiler.
    pub fn has_loaded(&self, program: &Program) -> bool {
        self.modules
            .slot(program)
            .try_lock()
            .is_some_and(|module| module.is_some())
    }
}

impl Stream {
    /// The kernel `name` of `program`. The first use of a program compiles it, which blocks.
    pub fn kernel(&self, program: &Program, name: &str) -> Result<Kernel> {
        let module = self.module(program)?;
        let name = CString::new(name).expect("a kernel's name holds no NUL");
        // SAFETY: modules are never unloaded.
        let function = unsafe { result::module::get_function(module.0, name) }?;
        Ok(Kernel(Handle(function)))
    }

    /// Compiles side by side, or reads from the cache, those of `programs` that are not loaded.
    pub fn load(&self, programs: &[Program]) -> Result<()> {
        let missing: Vec<_> = programs
            .iter()
            .filter(|program| !self.gpu().has_loaded(program))
            .collect();
        missing
            .par_iter()
            .try_for_each(|program| self.module(program).map(drop))
    }

    fn module(&self, program: &Program) -> Result<Module> {
        self.enter()?;
        let gpu = self.gpu();
        let slot = gpu.modules.slot(program);
        let mut slot = slot.lock();
        if let Some(module) = *slot {
            return Ok(module);
        }
        let code = cache::cubin(gpu.nvrtc(), program, gpu.info().compute_capability)?;
        // SAFETY: the code is a whole cubin, fresh from the compiler or checksummed.
        let module = unsafe { result::module::load_data(code.as_ptr().cast()) }?;
        Ok(*slot.insert(Handle(module)))
    }

    /// Queues a kernel. An empty grid does nothing.
    ///
    /// # Safety
    /// The arguments must match the kernel's parameters in number, order and type, and the kernel
    /// must stay within its buffers.
    pub unsafe fn launch(
        &self,
        kernel: Kernel,
        launch: Launch,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        if launch.grid.0.contains(&0) {
            return Ok(());
        }
        let raw = self.enter()?;
        fault::check(Call::Launch)?;
        if launch.shared_bytes > DEFAULT_SHARED_BYTES {
            self.allow_all_shared_memory(kernel)?;
        }
        let address = |argument: &&dyn Argument| Argument::address(*argument).cast_mut();
        let mut addresses: Vec<_> = arguments.iter().map(address).collect();
        let (grid, block) = (launch.grid.to_driver()?, launch.block.to_driver()?);
        let shared = launch.shared_bytes as u32;
        self.job().count(Counter::Launches, 1);
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        Ok(unsafe { result::launch_kernel(kernel.0.0, grid, block, shared, raw, &mut addresses) }?)
    }

    /// Raises the cap all the way, since another thread may launch the kernel with another size.
    fn allow_all_shared_memory(&self, kernel: Kernel) -> Result<()> {
        use sys::CUfunction_attribute::{
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as DYNAMIC,
            CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES as STATIC,
        };
        let most = self.gpu().info().shared_memory_per_block as i32;
        // SAFETY: the function is live.
        unsafe {
            let taken = result::function::get_function_attribute(kernel.0.0, STATIC)?;
            result::function::set_function_attribute(kernel.0.0, DYNAMIC, most - taken)?;
        }
        Ok(())
    }
}
