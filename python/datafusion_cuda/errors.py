"""The exceptions of this package."""


class Error(Exception):
    """The base of them all."""


class PlanError(Error, ValueError):
    """The SQL, an option or a setting is wrong. Nothing has run."""


class ExecutionError(Error, RuntimeError):
    """A query failed on its data, a file or the GPU."""


class OutOfMemoryError(ExecutionError, MemoryError):
    """A query needs more host or device memory than its limit allows."""
