//! The parts of the extension that datafusion-ffi carries into a context of the `datafusion` package.
//!
//! That package finds each part by a method with a set name, which gives a capsule.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::catalog::{TableFunctionImpl, TableProviderFactory};
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{
    AggregateUDF, ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature,
};
use datafusion_cuda::{SessionStateBuilderExt, expr_fn};
use datafusion_ffi::proto::logical_extension_codec::FFI_LogicalExtensionCodec;
use datafusion_ffi::table_provider_factory::FFI_TableProviderFactory;
use datafusion_ffi::udaf::FFI_AggregateUDF;
use datafusion_ffi::udf::FFI_ScalarUDF;
use datafusion_ffi::udtf::FFI_TableFunction;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::runtime;

type Capsule<'py> = PyResult<Bound<'py, PyCapsule>>;

#[pyfunction]
pub fn scalar_functions() -> Vec<Scalar> {
    let export = |function: Arc<ScalarUDF>| match function.name().starts_with("gbdt_predict") {
        true => Scalar(Arc::new(ModelAsView(function).into())),
        false => Scalar(function),
    };
    expr_fn::scalar_functions()
        .into_iter()
        .map(export)
        .collect()
}

#[pyfunction]
pub fn aggregate_functions() -> Vec<Aggregate> {
    expr_fn::aggregate_functions()
        .into_iter()
        .map(Aggregate)
        .collect()
}

#[pyfunction]
pub fn table_functions() -> Vec<(String, TableFunction)> {
    let function = Arc::clone(ours().table_functions()["cuda_status"].function());
    vec![("cuda_status".to_owned(), TableFunction(function))]
}

/// The readers of vector files. An index is left out: searching and changing it need planner rules.
#[pyfunction]
pub fn table_factories() -> Vec<(String, Factory)> {
    let factories = ours().table_factories().clone().into_iter();
    factories
        .filter(|(format, _)| format != "VECTOR_INDEX")
        .map(|(format, factory)| (format, Factory(factory)))
        .collect()
}

/// A session with nothing of DataFusion's own.
fn ours() -> SessionState {
    SessionStateBuilder::new().with_cuda().build()
}

#[pyclass(frozen)]
pub struct Scalar(Arc<ScalarUDF>);

#[pymethods]
impl Scalar {
    fn __datafusion_scalar_udf__<'py>(&self, py: Python<'py>) -> Capsule<'py> {
        let function = FFI_ScalarUDF::from(Arc::clone(&self.0));
        PyCapsule::new_with_value(py, function, c"datafusion_scalar_udf")
    }
}

#[pyclass(frozen)]
pub struct Aggregate(Arc<AggregateUDF>);

#[pymethods]
impl Aggregate {
    fn __datafusion_aggregate_udf__<'py>(&self, py: Python<'py>) -> Capsule<'py> {
        let function = FFI_AggregateUDF::from(Arc::clone(&self.0));
        PyCapsule::new_with_value(py, function, c"datafusion_aggregate_udf")
    }
}

#[pyclass(frozen)]
pub struct TableFunction(Arc<dyn TableFunctionImpl>);

#[pymethods]
impl TableFunction {
    fn __datafusion_table_function__<'py>(&self, session: Bound<'py, PyAny>) -> Capsule<'py> {
        let (runtime, codec) = (Some(runtime::handle()?.clone()), codec_of(&session)?);
        let function = FFI_TableFunction::new_with_ffi_codec(Arc::clone(&self.0), runtime, codec);
        PyCapsule::new_with_value(session.py(), function, c"datafusion_table_function")
    }
}

#[pyclass(frozen)]
pub struct Factory(Arc<dyn TableProviderFactory>);

#[pymethods]
impl Factory {
    fn __datafusion_table_provider_factory__<'py>(
        &self,
        session: Bound<'py, PyAny>,
    ) -> Capsule<'py> {
        let (runtime, codec) = (Some(runtime::handle()?.clone()), codec_of(&session)?);
        let factory = FFI_TableProviderFactory::new_with_ffi_codec(self.0.clone(), runtime, codec);
        PyCapsule::new_with_value(session.py(), factory, c"datafusion_table_provider_factory")
    }
}

/// The package hands over a session, or just its codec.
fn codec_of(session: &Bound<'_, PyAny>) -> PyResult<FFI_LogicalExtensionCodec> {
    let capsule = match session.is_instance_of::<PyCapsule>() {
        true => session.clone(),
        false => session.call_method0("__datafusion_logical_extension_codec__")?,
    };
    let name = c"datafusion_logical_extension_codec";
    let codec = capsule.cast::<PyCapsule>()?.pointer_checked(Some(name))?;
    // SAFETY: a capsule of this name holds this struct, and `register` has checked its version.
    Ok(unsafe { codec.cast::<FFI_LogicalExtensionCodec>().as_ref() }.clone())
}

/// A function of a model. FFI repeats a constant for each row, and the rows of a string view share
/// their text, which can be megabytes.
#[derive(Debug, PartialEq, Eq, Hash)]
struct ModelAsView(Arc<ScalarUDF>);

impl ScalarUDFImpl for ModelAsView {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn coerce_types(&self, types: &[DataType]) -> DataFusionResult<Vec<DataType>> {
        let mut types = self.0.coerce_types(types)?;
        if let Some(model) = types.first_mut() {
            *model = DataType::Utf8View;
        }
        Ok(types)
    }

    fn return_type(&self, types: &[DataType]) -> DataFusionResult<DataType> {
        self.0.return_type(types)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> DataFusionResult<FieldRef> {
        self.0.return_field_from_args(arguments)
    }

    fn invoke_with_args(&self, arguments: ScalarFunctionArgs) -> DataFusionResult<ColumnarValue> {
        self.0.invoke_with_args(arguments)
    }
}
