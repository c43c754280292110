"""The extension in a context of the `datafusion` package."""

from typing import TYPE_CHECKING

from . import _native
from .errors import Error

if TYPE_CHECKING:
    import datafusion

# The layout of datafusion-ffi's structs holds within one major version.
DATAFUSION_MAJOR = "55"


def register(context: "datafusion.SessionContext") -> None:
    """Adds the functions, `cuda_status()` and the vector file readers to `context`.

    Joins, graphs, indexes, rewrites and `SET cuda.*` need this package's own `SessionContext`.
    """
    import datafusion
    from datafusion.user_defined import AggregateUDF, ScalarUDF, TableFunction

    if not isinstance(context, datafusion.SessionContext):
        raise TypeError(
            f"register needs a datafusion.SessionContext, but got {type(context).__module__}."
            f"{type(context).__name__}; datafusion_cuda.SessionContext has the extension already"
        )
    if datafusion.__version__.split(".")[0] != DATAFUSION_MAJOR:
        raise Error(
            f"register needs datafusion {DATAFUSION_MAJOR}, but {datafusion.__version__} is "
            "installed: install that version, or use datafusion_cuda.SessionContext"
        )
    for scalar in _native.scalar_functions():
        context.register_udf(ScalarUDF.from_pycapsule(scalar))
    for aggregate in _native.aggregate_functions():
        context.register_udaf(AggregateUDF.from_pycapsule(aggregate))
    for name, function in _native.table_functions():
        context.register_udtf(TableFunction(name, function, context))
    for name, factory in _native.table_factories():
        context.register_table_factory(name, factory)
