"""Has aiter's own compilers put a row's FlyDSL kernels into the cache on disk, in a process without a GPU."""

import os
import tempfile
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from tuner.core.table import Row, Table, TableFormat
from tuner.support.patching import variables_set

_done: dict[str, bool] = {}  # thousands of pairs share a few hundred kernels


def compile_row(row: Row, table: TableFormat, compilers: Iterable[str], has_bias: bool = False) -> bool:
    """Tells whether it has such kernels, and all of them compiled. `compilers` are modules of `aiter.aot.flydsl`."""
    # Without a GPU to ask, aiter and FlyDSL have to be told what to compile for.
    os.environ.update(FLYDSL_GPU_ARCH=row.key.gfx, GPU_ARCHS=row.key.gfx, CU_NUM=str(row.key.cu_num))
    os.environ["AITER_AOT_IMPORT"] = "1"  # and not to load the native ops
    compiled = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, table.file_name)
        path.write_text(Table(table, (row,)).render())
        for name in compilers:
            with variables_set({table.variable: str(path)}):  # or importing it merges aiter's tables
                compiler = import_module(f"aiter.aot.flydsl.{name}")
            for job in (job for job in compiler.parse_csv(str(path)) if job.get("enable_bias", has_bias) == has_bias):
                if repr(job) not in _done:
                    _done[repr(job)] = compiler.compile_one_config(**job).get("compile_time") is not None
                compiled.append(_done[repr(job)])
    return bool(compiled) and all(compiled)
