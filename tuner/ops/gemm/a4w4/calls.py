"""Calls into aiter's a4w4 GEMM kernels, made as its public `gemm_a4w4` makes them, and sees what that launches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import aiter
import torch
from torch import Tensor

from tuner.aiter.tree import AiterTree
from tuner.kernels.quantise import quantise_activations
from tuner.ops.aiter_tensors import as_scales, as_weights
from tuner.ops.family import Family, Launcher, chosen_by
from tuner.ops.gemm.a4w4 import calls
from tuner.ops.gemm.a4w4.native_families import CK_MODULE, ck_goes_by_name, is_asm, listing_for
from tuner.ops.gemm.identification import identified
from tuner.ops.gemm.rebuilding import explaining_unbuilt, rebuild_advice
from tuner.ops.gemm.split_k import with_atomic_adds
from tuner.ops.operation import Launched
from tuner.patching import watched
from tuner.shape import Shape
from tuner.tables.table import Row

Quantised = tuple[Tensor, Tensor]


def quantise(a: Tensor) -> Quantised:
    values, scales = quantise_activations(a)
    return values.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)


def _operands(a: Quantised, b: Tensor, b_scale: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return a[0], as_weights(b), a[1], as_scales(b_scale)


def _output(a: Quantised, b: Tensor) -> Tensor:
    return torch.empty((-(-len(a[0]) // 32) * 32, len(b)), dtype=torch.bfloat16, device=b.device)


def asm_gemm(a: Quantised, b: Tensor, b_scale: Tensor, name: str, log2_splits: int) -> Tensor:
    """An empty name leaves the choice to aiter's heuristic."""
    out = _output(a, b)
    aiter.gemm_a4w4_asm(*_operands(a, b, b_scale), out, name, bpreshuffle=True, log2_k_split=log2_splits)
    return out[: len(a[0])]


def ck_gemm(a: Quantised, b: Tensor, b_scale: Tensor, kernel_id: int, log2_splits: int) -> Tensor:
    """Goes through aiter's tuning module, the only one that is built with every CK kernel."""
    out = _output(a, b)
    aiter.gemm_a4w4_blockscale_tune(*_operands(a, b, b_scale), out, kernel_id, log2_splits)
    return out[: len(a[0])]


def public_gemm(a: Quantised, b: Tensor, b_scale: Tensor) -> Tensor:
    """Whatever aiter's active table chooses."""
    out: Tensor = aiter.gemm_a4w4(*_operands(a, b, b_scale), dtype=torch.bfloat16, bpreshuffle=True)
    return out


def launcher(run: Callable[..., Tensor], log2_splits: int) -> Launcher:
    return Launcher(run, (with_atomic_adds(("triton",), 2**log2_splits),), quantise)


def public(shape: Shape) -> Launcher:
    return launcher(public_gemm, 4)  # its table may choose any split


def _launched_cells(a: Quantised, b: Tensor, b_scale: Tensor) -> dict[str, str] | None:
    """The table cells of the kernel that the public op starts, seen from its call into native code."""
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


def launched(
    row: Row, operands: Sequence[Tensor], environment: Mapping[str, str], families: Sequence[Family]
) -> Launched:
    tree, (a, b, b_scale) = AiterTree.installed(), operands
    assert tree
    quantised, advice = (calls.quantise(a), b, b_scale), rebuild_advice(tree, CK_MODULE)
    with explaining_unbuilt(advice):
        cells = _launched_cells(*quantised)
    if cells is None:
        doubt = "aiter launched neither an ASM nor a CK kernel, and we cannot watch its other backends"
        return Launched(public(row.key.shape), "another backend", obeys_row=True, doubt=doubt)
    if not (ran := chosen_by(families, replace(row, cells=cells))):
        return Launched(public(row.key.shape), "aiter's heuristic kernel", obeys_row=False)
    name, log2_splits = cells["kernelName"], ran.integers()["splitK"]
    claimed = Launched(
        launcher(public_gemm, log2_splits),
        f"{name} with splitK={cells['splitK']}",
        obeys_row=ran == chosen_by(families, row),
    )
    # A module that is given the kernel's name launches that one, or raises.
    if not claimed.obeys_row or is_asm(name) or ck_goes_by_name(tree):
        return claimed
    known = {
        k.name: partial(calls.ck_gemm, *quantised, k.id, log2_splits) for k in listing_for(name, tree).by_name.values()
    }
    return identified(claimed, partial(calls.public_gemm, *quantised), name, known, advice)
