"""The operation `fmoe`."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.aiter.tree import AiterTree
from tuner.models.config import Serving
from tuner.models.layers import Experts, Layer
from tuner.ops.moe.examples import EXAMPLES
from tuner.ops.moe.formats import FP4, PER_32
from tuner.ops.moe.in_aiter import MoeInAiter
from tuner.ops.moe.operands import operands_of
from tuner.ops.moe.serving import call_remarks, layer_shape, settled
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.torch_family import TorchMoe
from tuner.ops.moe.triton_family import TritonMoe
from tuner.ops.operation import Lookup, Operand, rate_cells
from tuner.padding import round_up
from tuner.settings import Settings

if TYPE_CHECKING:
    from tuner.ops.case import Case
    from tuner.quant.draw import Draw

# The key begins with the device in all but the oldest releases.
_LINE = re.compile(
    r"\[fused_moe\] (using \dstage(?: xbf16)? (?:default|\([^()]*\))|using '\w+'|no tuned FlyDSL config)"
    r" for \((?:'gfx\w+', )?(?:\d+, )??((?:\d+, ){5}[^\d()][^()]*)\)"
)
_NOT_SHUFFLED = (
    "aiter warns that the server's MoE weights are not marked as shuffled (is_shuffled=False). Tuned kernels expect "
    "shuffled weights and may give wrong results there; mend the server before you deploy rows"
)


class FusedMoe(MoeInAiter):
    families = (*MoeInAiter.aiter_families, TritonMoe, TorchMoe)
    label = "MoE"
    json_key = "moe"
    examples = EXAMPLES
    shipped_lists: ClassVar[Mapping[str, str]] = {"cpu": "cpu_moe", "cuda": "gpu_mode_moe"}
    log_mark = "[fused_moe] "
    log_warnings: ClassVar[Mapping[str, str]] = {"but is_shuffled=False": _NOT_SHUFFLED}

    def from_log(self, text: str) -> Lookup | None:
        if not (match := _LINE.match(text)):
            return None
        cells = [re.sub(r"^<|: \d+>$", "", cell.strip("'\" ")) for cell in match[2].split(",")]
        shape = MoeShape.from_cells(dict(zip(MoeShape.COLUMNS, cells, strict=True)))
        is_mxfp4 = shape.q_dtype_w == FP4 and shape.q_type == PER_32
        other = "" if is_mxfp4 or not shape.unsupported() else f"{shape.q_dtype_w.removeprefix('torch.')} MoE"
        return Lookup(shape, not match[1].endswith(("default", "config")), other)

    def miss_line(self, shape: MoeShape) -> str:
        return f"[fused_moe] using 2stage default for {(0, *shape.values())}"

    def from_layer(self, layer: Layer) -> MoeShape | None:
        return layer_shape(layer) if isinstance(layer, Experts) else None

    def settle(self, shape: MoeShape, serving: Serving, is_model: bool, tree: AiterTree | None) -> list[MoeShape]:
        return settled(shape, serving, is_model, tree)

    def remarks(self, shape: MoeShape, serving: Serving, is_model: bool) -> list[str]:
        return call_remarks(shape, serving, is_model)

    def from_task(self, sizes: Mapping[str, int]) -> MoeShape | None:
        if not sizes.keys() >= {"bs", "dhidden", "dexpert", "nroutedexperts", "nexpertspertoken"}:
            return None
        shared = sizes.get("nsharedexperts", 0)
        dims = [round_up(sizes[name], 256) for name in ("dhidden", "dexpert")]  # as the task pads its weights
        counts = [sizes["nroutedexperts"] + shared, sizes["nexpertspertoken"] + shared]
        values = (sizes["bs"] * sizes.get("seqlen", 1), *dims, *counts)
        return MoeShape.from_cells(dict(zip(MoeShape.SIZES, map(str, values), strict=True)))

    def measured_cells(self, shape: MoeShape, us: float, err_ratio: float) -> dict[str, str]:
        work = shape.work()
        moved = work.weights + 3 * shape.token * shape.model_dim  # aiter counts every expert, at a byte a value
        # The whole call is timed and checked, so the stages have no figures of their own.
        stages = {"us1": "0", "us2": "0", "err1": f"{err_ratio:.1%}", "err2": f"{err_ratio:.1%}"}
        return rate_cells(us, work.flops, moved) | stages

    def operands(self, shape: MoeShape) -> Sequence[Operand]:
        return operands_of(shape)

    def case(self, shape: MoeShape, draw: "Draw", settings: Settings) -> "Case[Any]":
        from tuner.ops.moe.case import MoeCase

        return MoeCase(shape, draw, settings)
