"""What can be wrong with the kernels that a row names."""

import re
from collections.abc import Iterator

from tuner.aiter.tree import AiterTree
from tuner.ops.finding import RETUNE, Finding, unjudged
from tuner.ops.moe.catalogue import PREFIXES, moe_kernels
from tuner.ops.moe.catalogue.kernel import WHOLE, MoeKernel, MoeTypes
from tuner.ops.moe.choice import WHOLE_IMPLEMENTATION, Choice, shipped_choices
from tuner.ops.moe.shape import MoeShape

# The rows of a block that a kernel works on, as its name gives them. `sbm` is the block where it differs from the tile.
_BLOCKS_IN_NAMES = (
    re.compile(r".*_sbm(\d+)"),
    re.compile(r"moe_ck2stages_gemm\d_\d+x(\d+)x"),
    re.compile(r"flydsl_mxmoe_g\d_a\dw4_(\d+)x"),
    re.compile(r"(?:flydsl_moe\d|opus_moe1)_\w*?_t(\d+)x"),
    re.compile(r"_ZN\w*?fmoe_stage1_\w*?_(\d+)x"),
)
_STAGE_WORDS = {WHOLE: "a one-stage kernel", 1: "a kernel of stage 1", 2: "a kernel of stage 2"}
# For when no aiter is at hand: the expert counts for which any release that we have read builds mxmoe's sort kernel.
_SORTED_EXPERTS = (32, 33, 48, 56, 64, 96, 128, 129, 256, 257, 288, 289, 384, 385, 512, 513, 896)


def kernel_findings(
    origin: str, shape: MoeShape, choice: Choice, types: MoeTypes, tree: AiterTree | None
) -> Iterator[Finding]:
    if choice.first.startswith(WHOLE_IMPLEMENTATION):
        if not (tree and _ships(tree, types, choice.first)):
            yield unjudged(origin, "aiter keeps no list of whole MoE implementations that we can read")
        return
    for stage, name in zip((WHOLE,) if choice.is_one_stage else (1, 2), choice.names, strict=True):
        if not name:
            if stage != WHOLE:
                yield Finding(origin, f"kernelName{stage} is blank, on which aiter raises", RETUNE)
            continue
        yield from _block_findings(origin, stage, name, choice.block_m)
        if tree is None:
            yield from _name_findings(origin, shape, stage, name)
        elif kernel := moe_kernels(tree, types).find(name):
            yield from _fit_findings(origin, shape, choice, stage, kernel)
        else:
            yield _absence_finding(origin, name, types, tree)
    if choice.second.startswith("flydsl_mxmoe_") and not choice.first.startswith("flydsl_mxmoe_"):
        yield Finding(origin, f"{choice.second} can only follow an mxmoe first stage, and aiter raises", RETUNE)


def _block_findings(origin: str, stage: int, name: str, block_m: int) -> Iterator[Finding]:
    match = next(filter(None, (pattern.match(name) for pattern in _BLOCKS_IN_NAMES)), None)
    if match and (wanted := int(match[1])) != block_m:
        cause = f"block_m = {block_m}, but {name} works on blocks of {wanted} rows"
        # aiter's own tuner has paired FlyDSL's 16-row first stage with blocks of 32.
        yield Finding(origin, cause, RETUNE, (stage, wanted, block_m) != (1, 16, 32))


def _name_findings(origin: str, shape: MoeShape, stage: int, name: str) -> Iterator[Finding]:
    """What can be told without an aiter. Each backend but ASM and CKTile has a tile in its names."""
    has_tile = name.startswith(("_ZN", "cktile_")) or re.search(r"\d+x\d+", name)
    if not name.startswith(PREFIXES) or not has_tile:
        yield Finding(origin, f"aiter has no kernel {name} for these types", RETUNE)
    elif name.startswith("flydsl_mxmoe_") and stage == 1 and shape.expert not in _SORTED_EXPERTS:
        cause = f"in no release that we know has mxmoe a sort kernel for {shape.expert} experts"
        yield Finding(origin, cause, "tune the shape again, or name a later aiter with --aiter")


def _fit_findings(origin: str, shape: MoeShape, choice: Choice, stage: int, kernel: MoeKernel) -> Iterator[Finding]:
    if kernel.stage != stage:
        yield Finding(origin, f"{kernel.name} is {_STAGE_WORDS[kernel.stage]}, not {_STAGE_WORDS[stage]}", RETUNE)
    elif objection := kernel.objection(shape):
        yield Finding(origin, f"aiter cannot launch {kernel.name}: {objection}", RETUNE)
    elif stage == WHOLE and (choice.xbf16, choice.flat) != (kernel.xbf16, kernel.flat):
        cause = f"{kernel.name} needs xbf16 = {kernel.xbf16} and flat = {kernel.flat}, or it misreads its input"
        yield Finding(origin, cause, "write those values")
    elif not kernel.divides(shape):
        yield Finding(origin, f"the tiles of {kernel.name} do not divide this shape", "run verify", is_error=False)


def _absence_finding(origin: str, name: str, types: MoeTypes, tree: AiterTree) -> Finding:
    catalogue, is_shipped = moe_kernels(tree, types), _ships(tree, types, name)
    if catalogue.denies(name) and is_shipped:
        return Finding(origin, f"aiter's own tables name {name}, but it lists no such kernel", "run verify", False)
    if catalogue.denies(name) or not (is_shipped or name.startswith(PREFIXES)):
        return Finding(origin, f"aiter has no kernel {name} for these types", RETUNE)
    return unjudged(origin, "the list of aiter's that would hold their MoE kernels could not be read")


def _ships(tree: AiterTree, types: MoeTypes, name: str) -> bool:
    return any(name in choice.names for choice in shipped_choices(tree).get(types, ()))
