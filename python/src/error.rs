//! DataFusion's errors as the package's exceptions.

use datafusion::arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use pyo3::{PyErr, import_exception};

import_exception!(datafusion_cuda.errors, PlanError);
import_exception!(datafusion_cuda.errors, ExecutionError);
import_exception!(datafusion_cuda.errors, OutOfMemoryError);

/// Lets `?` take an error of DataFusion, Arrow or Python.
pub struct Error(PyErr);

pub type Result<T> = std::result::Result<T, Error>;

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        use DataFusionError::*;
        let message = datafusion_cuda::files::explain(&error);
        Self(match error.find_root() {
            SQL(..) | Plan(_) | SchemaError(..) | Configuration(_) | NotImplemented(_)
            | Collection(_) => PlanError::new_err(message),
            ResourcesExhausted(_) => OutOfMemoryError::new_err(message),
            _ => ExecutionError::new_err(message),
        })
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        DataFusionError::from(error).into()
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        error.0
    }
}
