"""Fills FlyDSL's cache on disk for a row, without a GPU, through aiter's own ahead-of-time compiler."""

import os
import tempfile
from importlib import import_module
from pathlib import Path

from tuner.ops.moe.table import MOE_TABLE
from tuner.patching import variables_set
from tuner.tables.table import Row, Table

_done: set[str] = set()  # thousands of pairs share a few hundred kernels


def compile_row(row: Row, has_bias: bool) -> None:
    # Without a GPU to ask, aiter and FlyDSL have to be told what to compile for.
    os.environ.update(FLYDSL_GPU_ARCH=row.key.gfx, GPU_ARCHS=row.key.gfx, CU_NUM=str(row.key.cu_num))
    os.environ["AITER_AOT_IMPORT"] = "1"  # and not to load the native ops
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, MOE_TABLE.file_name)
        path.write_text(Table(MOE_TABLE, (row,)).render())
        for name in _compilers(row):
            with variables_set(
                {MOE_TABLE.variable: str(path)}
            ):  # or importing it merges, and may rewrite, aiter's tables
                compiler = import_module(f"aiter.aot.flydsl.{name}")
            for job in compiler.parse_csv(str(path)):
                if bool(job.get("enable_bias", has_bias)) == has_bias and repr(job) not in _done:
                    _done.add(repr(job))
                    compiler.compile_one_config(**job)


def _compilers(row: Row) -> list[str]:
    names = row.cells["kernelName1"] + row.cells["kernelName2"]
    return ["moe", "mxfp4_moe"] if "flydsl_mxmoe_" in names or "flydsl_moe2_layout_" in names else ["moe"]
