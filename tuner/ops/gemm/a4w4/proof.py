"""What aiter's public `gemm_a4w4` really launches for a row."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from tuner.aiter.tree import AiterTree
from tuner.ops.family import Family, chosen_by
from tuner.ops.gemm.a4w4 import calls
from tuner.ops.gemm.a4w4.catalogue import CK_MODULE, ck_goes_by_name, ck_kernels, is_asm
from tuner.ops.gemm.identification import identified
from tuner.ops.gemm.rebuilding import explaining_unbuilt, rebuild_advice
from tuner.ops.operation import Launched
from tuner.tables.table import Row


def launched(row: Row, operands: Sequence[Tensor], families: Sequence[Family]) -> Launched:
    tree, (a, b, b_scale) = AiterTree.installed(), operands
    assert tree
    quantised, advice = (calls.quantise(a), b, b_scale), rebuild_advice(tree, CK_MODULE)
    with explaining_unbuilt(advice):
        cells = calls.launched(*quantised)
    if cells is None:
        doubt = "aiter launched neither an ASM nor a CK kernel, and we cannot watch its other backends"
        return Launched(calls.PUBLIC, "another backend", obeys_row=True, doubt=doubt)
    if not (ran := chosen_by(families, replace(row, cells=cells))):
        return Launched(calls.PUBLIC, "aiter's heuristic kernel", obeys_row=False)
    name, log2_splits = cells["kernelName"], ran.integers()["splitK"]
    public = calls.launcher(calls.public_gemm, log2_splits)
    claimed = Launched(public, f"{name} with splitK={cells['splitK']}", obeys_row=ran == chosen_by(families, row))
    # A module that is given the kernel's name launches that one, or raises.
    if not claimed.obeys_row or is_asm(name) or ck_goes_by_name(tree):
        return claimed
    known = {k.name: partial(calls.ck_gemm, *quantised, k.id, log2_splits) for k in ck_kernels(tree).values()}
    return identified(claimed, partial(calls.public_gemm, *quantised), name, known, advice)
