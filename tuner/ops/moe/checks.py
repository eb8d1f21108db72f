"""What can be wrong with the MoE rows, and with the kernels that they name."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from tuner.aiter.tree import AiterTree
from tuner.core.merge import shipped_paths
from tuner.core.table import Key, Row, Table, read_table
from tuner.ops.finding import RETUNE, Finding, unjudged
from tuner.ops.moe.catalogue import PREFIXES, moe_kernels
from tuner.ops.moe.catalogue.kernel import FP8_OF, WHOLE, MoeKernel, MoeTypes
from tuner.ops.moe.choice import (
    WHOLE_IMPLEMENTATION,
    Choice,
    can_be_pinned,
    is_replaced,
    shipped_choices,
    takes_cktile_path,
)
from tuner.ops.moe.serving import looks_parallel
from tuner.ops.moe.shape import MoeShape, pad_tokens
from tuner.ops.moe.table import MOE_TABLE, MOST_SOUND_ERR
from tuner.support.csv_files import number

# The rows of a block that a kernel works on, as its name gives them. `sbm` is the block where it differs from the tile.
_BLOCKS_IN_NAMES = (
    re.compile(r".*_sbm(\d+)"),
    re.compile(r"moe_ck2stages_gemm\d_\d+x(\d+)x"),
    re.compile(r"flydsl_mxmoe_g\d_a\dw4_(\d+)x"),
    re.compile(r"(?:flydsl_moe\d|opus_moe1)_\w*?_t(\d+)x"),
    re.compile(r"_ZN\w*?fmoe_stage1_\w*?_(\d+)x"),
)
_STAGE_WORDS = {WHOLE: "a one-stage kernel", 1: "a kernel of stage 1", 2: "a kernel of stage 2"}
_OTHER_BACKEND = "their MoE kernels are of a kind that we have no catalogue of"
# For when no aiter is at hand: the expert counts for which any release that we have read builds mxmoe's sort kernel.
_SORTED_EXPERTS = (32, 33, 48, 56, 64, 96, 128, 129, 256, 257, 288, 289, 384, 385, 512, 513, 896)


def table_findings(table: Table, tree: AiterTree | None) -> Iterator[Finding]:
    yield from _shadowed_findings(table, tree)
    for row in table.rows:
        for finding in (*_unreachable_findings(row, table, tree), *_row_findings(row, tree)):
            # Every deployed table carries aiter's own rows, and they do no more harm there than in aiter.
            is_aiters = finding.is_error and tree and (row.key, Choice.of(row.cells)) in _shipped(tree)
            yield replace(finding, is_error=False) if is_aiters else finding


@cache
def _shipped(tree: AiterTree) -> set[tuple[Key, Choice]]:
    paths = shipped_paths(MOE_TABLE, tree)
    return {(row.key, Choice.of(row.cells)) for path in paths for row in read_table(path, MOE_TABLE).rows}


def _shadowed_findings(table: Table, tree: AiterTree | None) -> Iterator[Finding]:
    """Yields rows that differ from an earlier one only in their activation."""
    if tree and not tree.capabilities.moe.ignores_activation:
        return
    firsts: dict[Key, Row] = {}
    for row in table.rows:
        assert isinstance(row.key.shape, MoeShape)
        first = firsts.setdefault(row.key._replace(shape=replace(row.key.shape, act_type="")), row)
        if first is not row and table.by_key[row.key] is row:
            whose = "this aiter's lookups" if tree else "most aiter releases"
            cause = f"{whose} ignore the activation, and use {first.origin} instead"
            yield Finding(row.origin, cause, "put the row that you serve first", is_error=False)


def _unreachable_findings(row: Row, table: Table, tree: AiterTree | None) -> Iterator[Finding]:
    """Yields a row that padding never reaches. Beside the padded row, it only warns."""
    shape = row.key.shape
    assert isinstance(shape, MoeShape)
    if (padded := pad_tokens(shape.token, tree)) != shape.token:
        is_served = row.key._replace(shape=shape.with_batch(padded)) in table.by_key
        cause = f"token = {shape.token} is never looked up: aiter pads it to {padded}"
        remedy = "delete the row" if is_served else f"tune token = {padded}"
        yield Finding(row.origin, cause, remedy, not is_served and not shape.unsupported())


def _row_findings(row: Row, tree: AiterTree | None) -> Iterator[Finding]:
    shape, cells = row.key.shape, row.cells
    assert isinstance(shape, MoeShape)
    if cells.get("_tag") and not row.key.fallback and not (tree and tree.capabilities.moe.reads_tagged_rows):
        whose = "this aiter hides" if tree else "aiter releases before v0.1.18 hide"
        yield Finding(row.origin, f"{whose} a row with _tag = {cells['_tag']}", "clear it", bool(tree))
    if row.key.gfx not in FP8_OF or "/" in cells["kernelName1"]:
        return  # a row for our own runtime
    if not (types := MoeTypes.of(row.key.gfx, shape)):
        yield _foreign_finding(row, shape)
        return
    choice = Choice.of(cells)
    yield from _error_findings(row)
    yield from _dispatch_findings(row, shape, choice, types, tree)
    if takes_cktile_path(choice, types):
        yield from _cktile_findings(row, shape, choice)
    else:
        yield from kernel_findings(row.origin, shape, choice, types, tree)
    is_cktile = takes_cktile_path(choice, types) or choice.second.startswith("cktile_")
    if is_cktile and shape.inter_dim % 256:
        cause = f"CKTile reads the wrong scales where inter_dim is no multiple of 256, and this has {shape.inter_dim}"
        yield Finding(row.origin, cause, f"{RETUNE} (https://github.com/ROCm/aiter/issues/5233)", is_error=False)


def _foreign_finding(row: Row, shape: MoeShape) -> Finding:
    own = FP8_OF[row.key.gfx]
    if other := {shape.q_dtype_a, shape.q_dtype_w} & (set(FP8_OF.values()) - {own}):
        return Finding(row.origin, f"aiter never looks up {min(other)} on {row.key.gfx}, whose FP8 is {own}", RETUNE)
    return unjudged(row.origin, "MoE kernels are known only for gated experts in the usual formats with a bf16 output")


def _error_findings(row: Row) -> Iterator[Finding]:
    for stage in (1, 2):
        try:
            error = number(row.cells, f"err{stage}") if row.cells.get(f"err{stage}") else 0.0
        except ValueError:
            continue  # aiter never reads the cell
        if error > MOST_SOUND_ERR:
            cause = f"the row records an error of {error:.0%} in stage {stage}, so its kernel may be wrong"
            yield Finding(row.origin, cause, "run verify, or tune the shape again", is_error=False)


def _dispatch_findings(
    row: Row, shape: MoeShape, choice: Choice, types: MoeTypes, tree: AiterTree | None
) -> Iterator[Finding]:
    if is_replaced(choice, types, tree) and not row.key.fallback:
        cause = "where FlyDSL is installed, a recent aiter logs this row and then runs other kernels"
        pin = ", or apply it through cfg_2stages.py" if can_be_pinned(choice, types) else ""
        yield Finding(row.origin, cause, f"tune the shape again{pin}", is_error=False)
    if choice.mask_fault and looks_parallel(shape):
        cause = f"this key looks like one rank's share under expert parallelism, where {choice.mask_fault}"
        yield Finding(row.origin, cause, "if it is, tune the shape again with --ep", is_error=False)


def _cktile_findings(row: Row, shape: MoeShape, choice: Choice) -> Iterator[Finding]:
    if choice.ksplit and shape.model_dim % (256 * choice.ksplit):
        yield Finding(row.origin, f"model_dim is not a multiple of 256 x ksplit = {256 * choice.ksplit}", RETUNE, False)
    if not all(choice.names):
        yield Finding(row.origin, "most aiter releases raise on a blank kernel name", "write cktile", False)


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
    """Yields what can be told without an aiter. Each backend but ASM and CKTile has a tile in its names."""
    has_tile = name.startswith(("_ZN", "cktile_")) or re.search(r"\d+x\d+", name)
    if not has_tile:
        yield Finding(origin, f"aiter has no kernel {name} for these types", RETUNE)
    elif not name.startswith(PREFIXES):
        yield unjudged(origin, _OTHER_BACKEND)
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
    if not name.startswith(PREFIXES) and name.partition("_")[0] in _shipped_backends(tree):
        return unjudged(origin, _OTHER_BACKEND)
    if catalogue.denies(name) or not name.startswith(PREFIXES):
        return Finding(origin, f"aiter has no kernel {name} for these types", RETUNE, lacks_kernel=True)
    return unjudged(origin, "the list of aiter's that would hold their MoE kernels could not be read")


def _ships(tree: AiterTree, types: MoeTypes, name: str) -> bool:
    return any(name in choice.names for choice in shipped_choices(tree).get(types, ()))


@cache
def _shipped_backends(tree: AiterTree) -> set[str]:
    """Returns the first words of the names in aiter's own rows that no catalogue of ours would hold."""
    names = (name for choices in shipped_choices(tree).values() for choice in choices for name in choice.names)
    return {name.partition("_")[0] for name in names if not name.startswith(PREFIXES)}
