"""Whose fault an exception in a trial is."""

import re
import sys
import traceback

from tuner.ops.family import Unsupported
from tuner.outcomes import Failed, Fault
from tuner.worker.locks import BuildFailed

_EXHAUSTED = ("OutOfMemoryError", "OutOfResources", "MemoryError")
# What a process meets that has waited for another's build, when that fails.
_UNBUILT = re.compile(r"No module named '(aiter\.jit\.)?module_|module_\w+\.so: cannot open shared object file")
# These do as they are told, so what they raise counts against their caller.
_LIBRARIES = {"torch", "triton", "numpy", "pandas", *sys.stdlib_module_names}
_PASSING_ON = "tuner.patching"


def failure_of(error: Exception) -> Failed:
    """`unsupported` is for a refusal, ours by `Unsupported` or any that comes from aiter's code."""
    if isinstance(error, Unsupported):
        return Failed(Fault.UNSUPPORTED, headline(error))
    if isinstance(error, BuildFailed) or _UNBUILT.search(str(error)):
        return Failed(Fault.BUILD_FAILED, headline(error))
    if type(error).__name__ in _EXHAUSTED or "out of memory" in str(error):
        return Failed(Fault.OUT_OF_RESOURCES, headline(error))
    if _is_ours(error):
        return Failed(Fault.INTERNAL_ERROR, f"{type(error).__name__}: {headline(error)}")
    return Failed(Fault.UNSUPPORTED, headline(error))


def _is_ours(error: Exception) -> bool:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = [module.partition(".")[0] for module in reversed(modules) if module != _PASSING_ON]
    return next((package for package in packages if package not in _LIBRARIES), "") == "tuner"


def headline(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    # Triton's compile errors quote the source first and give the cause last.
    return (lines[-1] if lines[0].startswith("at ") else lines[0])[:300]
