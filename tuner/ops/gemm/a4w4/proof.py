"""Sees what aiter's public `gemm_a4w4` really launches for a row."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor

from tuner.aiter.tree import AiterTree
from tuner.core.table import Row
from tuner.ops.family import Family, chosen_by
from tuner.ops.gemm.a4w4.calls import Quantised, ck_gemm, launcher, public, public_gemm, quantise
from tuner.ops.gemm.a4w4.native_families import AiterCk, is_asm, listing_for
from tuner.ops.gemm.a4w4.table import A4W4_TABLE
from tuner.ops.gemm.family import family_on
from tuner.ops.gemm.identification import identified
from tuner.ops.gemm.operation import by_its_lookup
from tuner.ops.gemm.rebuilding import explaining_unbuilt
from tuner.ops.operation import Launched
from tuner.support.patching import watched


def launched(
    row: Row, operands: Sequence[Tensor], environment: Mapping[str, str], families: Sequence[Family]
) -> Launched:
    tree, (a, b, b_scale) = AiterTree.installed(), operands
    assert tree
    quantised = (quantise(a), b, b_scale)
    with explaining_unbuilt():
        cells = _launched_cells(*quantised)
    if cells is None:
        return by_its_lookup(row, A4W4_TABLE, public(row.key.shape), operands)
    if not (ran := chosen_by(families, replace(row, cells=cells))):
        return Launched(public(row.key.shape), "aiter's heuristic kernel", obeys_row=False)
    name, log2_splits = cells["kernelName"], ran.integers()["splitK"]
    claimed = Launched(
        launcher(public_gemm, log2_splits),
        f"{name} with splitK={cells['splitK']}",
        obeys_row=ran == chosen_by(families, row),
    )
    # A module that is given the kernel's name launches that one, or raises.
    if not claimed.obeys_row or is_asm(name) or family_on(AiterCk, tree, *row.key[:2]).goes_by_name:
        return claimed
    known = {k.name: partial(ck_gemm, *quantised, k.id, log2_splits) for k in listing_for(name, tree).by_name.values()}
    return identified(claimed, partial(public_gemm, *quantised), name, known)


def _launched_cells(a: Quantised, b: Tensor, b_scale: Tensor) -> dict[str, str] | None:
    """Returns the table cells of the kernel that the public op starts, seen from its call into native code."""
    module = import_module("aiter.ops.gemm_op_a4w4")
    with watched(module, "gemm_a4w4_asm") as asm, watched(module, "gemm_a4w4_blockscale") as ck:
        public_gemm(a, b, b_scale)
    if asm:
        return {"kernelName": asm[-1].args[5], "splitK": str(asm[-1].options["log2_k_split"])}
    if not ck:
        return None
    # Older releases pass no name: their CK module has the row's kernel compiled in, or runs another.
    row: dict[str, Any] = module.get_GEMM_config(len(a[0]), len(b), 2 * b.shape[1])
    return {"kernelName": ck[-1].options.get("kernelName", row["kernelName"]), "splitK": str(ck[-1].options["splitK"])}
