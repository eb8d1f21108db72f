"""aiter's MoE kernels: pairs of stages from CK, CKTile, ASM, FlyDSL and Opus, and one-stage ASM."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tuner.aiter.modules import Module
from tuner.core.candidate import Candidate
from tuner.core.machine import Machine
from tuner.core.table import Row
from tuner.ops.family import Launcher, Space, TableFamily
from tuner.ops.flydsl_compiler import compile_row
from tuner.ops.moe.catalogue import KERNEL_SOURCES, moe_kernels
from tuner.ops.moe.catalogue.kernel import FP8_OF, MoeTypes
from tuner.ops.moe.catalogue.native import ck_modules
from tuner.ops.moe.choice import FAMILY, Choice, is_catalogued, shipped_choices, takes_cktile_path
from tuner.ops.moe.formats import FP8, FP8_FNUZ, SEPARATED
from tuner.ops.moe.pairing import BLOCKS, LaunchableChoices
from tuner.ops.moe.serving import is_selectable, needed_variables
from tuner.ops.moe.shape import MoeShape
from tuner.ops.moe.table import MOE_TABLE
from tuner.support.csv_files import Cells

# aiter launches other kernels for the same row under these.
_VARIANTS = ("AITER_MXFP4_INTERMEDIATE", "AITER_FLYDSL_STAGE2_FP8", "AITER_FLYDSL_FORCE_REDUCE")
_PLAIN_MXMOE = re.compile(r"flydsl_mxmoe_g\d_a4w4_\d+x256x256(?:_(?:f16in|nt|atomic|cshuffle|swiglu|situv2))*")
_EVERYTHING: Space = {"block_m": BLOCKS, "ksplit": (0, 2), "kernelName1": ("*",), "kernelName2": ("*",)}
_ROOMY_SIZES = {"model_dim": 7168, "inter_dim": 1536}  # which kernels of every type divide


class AiterMoe(TableFamily[MoeShape]):
    name = FAMILY
    table = MOE_TABLE
    devices = tuple(FP8_OF)
    parameters = ("block_m", "ksplit", "kernelName1", "kernelName2")
    allowed: Space = {"block_m": BLOCKS, "ksplit": range(65)}
    compile_s = 20.0  # two FlyDSL kernels

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._launchables: dict[object, LaunchableChoices] = {}
        self._listed: dict[LaunchableChoices, list[Candidate]] = {}  # tens of thousands, the same for every token count

    def warnings(self) -> list[str]:
        gfx = self.machine.device.gfx
        every = {MoeTypes.of(gfx, MoeShape(1, 1, 1, 1, 1)), *shipped_choices(self.tree)}
        faults = {
            label: fault
            for types in sorted(types for types in every if types and types.gfx == gfx)
            for label, fault in moe_kernels(self.tree, types).faults.items()
        }
        warnings = [
            f"aiter's {label} MoE kernels are unknown, as their list could not be read ({fault}), so only those that "
            "rows name are tried"
            for label, fault in faults.items()
        ]
        if gfx == "gfx950" and self.tree.capabilities.moe.has_flydsl and not self.machine.has_flydsl:
            warnings.append("aiter cannot use FlyDSL here, which has most of its MXFP4 MoE kernels; install flydsl")
        return warnings

    def refusal(self, shape: MoeShape) -> str | None:
        if shape.unsupported():
            return None
        gfx = self.machine.device.gfx
        kind = f"{shape.activation} experts in {shape.format.label}"
        kind += " with doweight_stage1" if shape.doweight_stage1 else ""
        if not (types := MoeTypes.of(gfx, shape)):
            other = FP8 if FP8_OF[gfx] == FP8_FNUZ else FP8_FNUZ
            return f"aiter never looks up {kind} as {other} on {gfx}, whose FP8 is {FP8_OF[gfx]}"
        roomy = MoeShape.from_cells(shape.cells() | {name: str(size) for name, size in _ROOMY_SIZES.items()})
        is_known = not moe_kernels(self.tree, types).faults and not self._ships_others(types)
        if is_known and not self._has_any(roomy, types, self.machine.has_flydsl):
            without = " without FlyDSL, which it cannot use here" if self._has_any(roomy, types, True) else ""
            return f"this aiter has no kernel for {kind} on {gfx}{without}"
        return self._call_refusal(shape, types, kind)

    def _call_refusal(self, shape: MoeShape, types: MoeTypes, kind: str) -> str | None:
        tree = self.tree
        is_limited = (types.activation, types.a, types.w) == ("situv2", "bf16", "fp4")
        if is_limited and (shape.is_masked or shape.call.bias) and tree.capabilities.moe.limits_situv2:
            return f"aiter raises on {kind} with an expert mask or biases; tune q_dtype_a = fp8 or fp4 instead"
        if not is_selectable(shape, types.gfx, tree):
            return f"this aiter never looks up {kind} at the token counts asked for: it takes another q_dtype_a there"
        is_separated_swiglu = (types.activation, types.w, shape.gate_mode) == ("swiglu", "fp4", SEPARATED)
        if is_separated_swiglu and "gate_mode" not in tree.capabilities.moe.options:
            return f"this aiter reads the weights of {kind} only with --gate-mode interleave"
        return None

    def _ships_others(self, types: MoeTypes) -> bool:
        """Tells whether aiter's own rows name a backend that we have no catalogue of."""
        return any(not is_catalogued(choice.first) for choice in shipped_choices(self.tree).get(types, ()))

    def _has_any(self, shape: MoeShape, types: MoeTypes, has_flydsl: bool) -> bool:
        launchable = self._launchable(shape, types, _EVERYTHING, has_flydsl)
        return any(launchable.cktile_choices(shape.token)) or any(launchable.choices())

    def conditions(self) -> dict[str, str]:
        variants = {name: os.environ[name] for name in _VARIANTS if name in os.environ}
        return {"the source of aiter's MoE kernels": self._source_digest, **variants}

    @cached_property
    def _source_digest(self) -> str:
        return self.tree.digest(KERNEL_SOURCES)

    def candidates(self, shape: MoeShape, space: Space) -> list[Candidate]:
        if not (types := MoeTypes.of(self.machine.device.gfx, shape)):
            return []
        launchable = self._launchable(shape, types, space, self.machine.has_flydsl)
        if launchable not in self._listed:
            self._listed[launchable] = [choice.candidate() for choice in launchable.choices()]
        return [*(choice.candidate() for choice in launchable.cktile_choices(shape.token)), *self._listed[launchable]]

    def offers(self, shape: MoeShape, space: Space, candidate: Candidate) -> bool:
        if not (types := MoeTypes.of(self.machine.device.gfx, shape)) or not candidate.params:
            return False
        choice = Choice.of(self.to_cells(candidate))
        return self._launchable(shape, types, space, self.machine.has_flydsl).holds(choice, shape.token)

    def knows(self, row: Row) -> bool:
        assert isinstance(row.key.shape, MoeShape)
        if not (types := MoeTypes.of(row.key.gfx, row.key.shape)):
            return True
        choice, kernels = Choice.of(row.cells), moe_kernels(self.tree, types)
        if takes_cktile_path(choice, types) and is_catalogued(choice.first):
            return True
        if choice in shipped_choices(self.tree).get(types, ()) and all(map(kernels.find, choice.names)):
            return True  # `LaunchableChoices` offers it to the shapes that it suits
        return all(name in kernels.listed for name in choice.names) or any(map(kernels.denies, choice.names))

    def _launchable(self, shape: MoeShape, types: MoeTypes, space: Space, has_flydsl: bool) -> LaunchableChoices:
        key = (shape.with_batch(1), shape.call, str(space), has_flydsl)
        if key not in self._launchables:
            self._launchables[key] = LaunchableChoices(self.tree, has_flydsl, types, shape, space)
        return self._launchables[key]

    def always_tried(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Returns the one-stage kernels, and mxmoe's pairs without their finer variants."""

        def is_few(values: dict[str, Any]) -> bool:
            names = (values["kernelName1"], values["kernelName2"])
            return "run_1stage" in values or all(_PLAIN_MXMOE.fullmatch(name) for name in names)

        return [candidate for candidate in candidates if is_few(candidate.values())]

    def default(self, shape: MoeShape) -> Candidate:
        return Candidate(self.name)

    def needs_compiling(self, candidate: Candidate) -> bool:
        names_flydsl = any(str(value).startswith("flydsl_") for _, value in candidate.params)
        return names_flydsl and self._compiles_ahead

    @cached_property
    def _compiles_ahead(self) -> bool:
        return self.tree.capabilities.compiles_ahead("moe")

    def compile_ahead(self, shape: MoeShape, candidate: Candidate, blank_args: Sequence[Any]) -> None:
        # Pads are compiled into a kernel without biases, and aiter's compiler knows none.
        if shape.call.bias or not (shape.call.hidden_pad or shape.call.intermediate_pad):
            row = self.to_row(shape, candidate)
            compile_row(row, self.table, flydsl_compilers(row), shape.call.bias)

    def bind(self, shape: MoeShape, candidate: Candidate) -> Launcher:
        from tuner.ops.moe.calls import pinned

        return pinned(shape, self.to_row(shape, candidate) if candidate.params else None)

    def to_cells(self, candidate: Candidate) -> dict[str, str]:
        return {key: str(value) for key, value in candidate.params}

    def from_cells(self, cells: Cells) -> Candidate | None:
        return None if "/" in cells["kernelName1"] else Choice.of(cells).candidate()

    def modules_for(self, row: Row) -> list[Module]:
        assert isinstance(row.key.shape, MoeShape)
        return ck_modules(MoeTypes.of(row.key.gfx, row.key.shape), Choice.of(row.cells).names)

    def needed_variables(self, shape: MoeShape) -> dict[str, str]:
        return needed_variables(shape, self.machine.device.gfx, self.machine.aiter)


def flydsl_compilers(row: Row) -> list[str]:
    names = row.cells["kernelName1"] + row.cells["kernelName2"]
    return ["moe", "mxfp4_moe"] if "flydsl_mxmoe_" in names or "flydsl_moe2_layout_" in names else ["moe"]
