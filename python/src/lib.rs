//! The native half of the Python package. `datafusion_cuda/` wraps it, and `_native.pyi` has its types.

mod arrow;
mod context;
mod error;
mod ffi;
mod frame;
mod runtime;
mod schema;
mod search;

use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pymodule]
mod _native {
    use std::path::PathBuf;

    use datafusion_cuda_kernels::device::Nvrtc;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::arrow::Rows;
    #[pymodule_export]
    use crate::context::Context;
    #[pymodule_export]
    use crate::ffi::{aggregate_functions, scalar_functions, table_factories, table_functions};
    #[pymodule_export]
    use crate::frame::{Batches, Frame};
    #[pymodule_export]
    use crate::search::Search;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn set_python_path(folders: Vec<PathBuf>) {
        Nvrtc::set_python_path(folders);
    }

    /// The NVRTC that a driver for this CUDA version would use on the oldest card. It needs no GPU.
    #[pyfunction]
    fn find_nvrtc(driver: u32) -> Option<PathBuf> {
        Some(Nvrtc::find(driver, (7, 5)).ok()?.path().to_owned())
    }
}
