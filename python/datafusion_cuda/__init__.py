"""GPU-accelerated percentiles, vector search and boosted trees, in DataFusion's SQL.

`SessionContext` has all of it. `register` adds the functions to a context of the `datafusion`
package. Importing touches no GPU, and everything also runs on the CPU.
"""

import sys
from pathlib import Path

from . import _native
from .context import SessionConfig, SessionContext, SQLOptions
from .dataframe import DataFrame
from .errors import Error, ExecutionError, OutOfMemoryError, PlanError
from .foreign import register
from .search import SearchHandle

__all__ = [
    "DataFrame",
    "Error",
    "ExecutionError",
    "OutOfMemoryError",
    "PlanError",
    "SQLOptions",
    "SearchHandle",
    "SessionConfig",
    "SessionContext",
    "register",
]
__version__ = _native.VERSION

# The working directory, which an empty entry stands for, is no place to load a compiler from.
_native.set_python_path([path for path in map(Path, sys.path) if path.is_absolute()])
