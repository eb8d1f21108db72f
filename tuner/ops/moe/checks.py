"""What can be wrong with the rows."""

import re
from collections.abc import Iterator
from dataclasses import replace

from tuner.aiter.tree import AiterTree
from tuner.ops.finding import RETUNE, Finding
from tuner.ops.moe.catalogue import forces_flydsl, needs_flydsl_off, stage_kernels
from tuner.ops.moe.shape import MOE_OP, MoeShape, pad_tokens
from tuner.tables.table import Key, Row, Table

_CK_TILE = re.compile(r"moe_ck2stages_gemm\d_\d+x(\d+)x")
_FLYDSL_TILE = re.compile(r"flydsl_moe\d_\w*?_t(\d+)x\w*?(?:_sbm(\d+)\w*)?$")
_SWIZZLE = re.compile(r"_xcd\d+")  # any of these kernels can take one
_KNOWN_PREFIXES = ("moe_ck2stages_", "flydsl_", "cktile", "opus_", "_ZN")


def shadowed_findings(table: Table, tree: AiterTree | None) -> Iterator[Finding]:
    """Rows that differ from an earlier one only in their activation."""
    if tree and not tree.mentions(MOE_OP, "__ignore__"):
        return
    firsts: dict[Key, Row] = {}
    for row in table.rows:
        assert isinstance(row.key.shape, MoeShape)
        first = firsts.setdefault(row.key._replace(shape=replace(row.key.shape, act_type="")), row)
        if first is not row and table.by_key[row.key] is row:
            cause = f"most aiter releases ignore the activation, and use {first.origin} instead"
            yield Finding(row.origin, cause, "put the row that you serve first", is_error=False)


def unreachable_findings(table: Table, tree: AiterTree | None) -> Iterator[Finding]:
    """Rows that padding never reaches. aiter ships some beside a padded row, or of other types: these only warn."""
    for row in table.rows:
        shape = row.key.shape
        assert isinstance(shape, MoeShape)
        if (padded := pad_tokens(shape.token, tree)) != shape.token:
            is_served = row.key._replace(shape=shape.with_batch(padded)) in table.by_key
            cause = f"token = {shape.token} is never looked up: aiter pads it to {padded}"
            remedy = "delete the row" if is_served else f"tune token = {padded}"
            yield Finding(row.origin, cause, remedy, not is_served and not shape.unsupported())


def row_findings(row: Row, tree: AiterTree | None) -> Iterator[Finding]:
    shape, cells = row.key.shape, row.cells
    assert isinstance(shape, MoeShape)
    if cells.get("_tag") and not row.key.fallback and not (tree and tree.mentions(MOE_OP, r'!= "flydsl_fallback"')):
        yield Finding(
            row.origin, f"older aiter releases hide a row with _tag = {cells['_tag']}", "clear it", bool(tree)
        )
    if shape.unsupported() or row.key.gfx != "gfx950" or cells.get("run_1stage", "0") != "0":
        return  # the rest is known only for SiLU with FP4 activations and weights, in two stages

    if needs_flydsl_off(row) and forces_flydsl(tree):
        cause = "where FlyDSL is installed, a recent aiter logs this row and then runs other kernels"
        yield Finding(row.origin, cause, "set AITER_FLYDSL_FORCE=0", is_error=False)
    ksplit = int(cells.get("ksplit", 0))
    names = {stage: cells[f"kernelName{stage}"] for stage in (1, 2)}
    if ksplit > 1 and not any(name.startswith("flydsl_") for name in names.values()):
        if shape.model_dim % (256 * ksplit):
            yield Finding(row.origin, f"model_dim is not a multiple of 256 x ksplit = {256 * ksplit}", RETUNE, False)
        if not all(names.values()):
            yield Finding(row.origin, "most aiter releases raise on a blank kernel name", "write cktile", False)
        return
    for stage, name in names.items():
        yield from _stage_findings(row, shape, stage, name, tree)


def _stage_findings(row: Row, shape: MoeShape, stage: int, name: str, tree: AiterTree | None) -> Iterator[Finding]:
    if not name:
        yield Finding(row.origin, f"kernelName{stage} is blank, on which aiter raises", RETUNE)
        return
    block_m, listed = int(row.cells["block_m"]), _SWIZZLE.sub("", name) if "_mxmoe_" in name else name
    kernel = stage_kernels(tree).get(listed) if tree else None
    match = _CK_TILE.match(name) or _FLYDSL_TILE.match(name)
    if match and (wanted := int(match[match.lastindex or 1])) != block_m:
        cause = f"block_m = {block_m}, but {name} works on blocks of {wanted} rows"
        # aiter's own tuner has paired FlyDSL's 16-row first stage with blocks of 32.
        yield Finding(row.origin, cause, RETUNE, (stage, wanted, block_m) != (1, 16, 32))
    if not name.startswith(_KNOWN_PREFIXES) or (tree and not kernel):
        yield Finding(row.origin, f"aiter has no kernel {name} for these types", RETUNE)
    elif kernel and kernel.stage != stage:
        yield Finding(row.origin, f"{name} is a kernel of stage {kernel.stage}, not {stage}", RETUNE)
    elif kernel and not kernel.fits(shape.model_dim, shape.inter_dim):
        yield Finding(row.origin, f"the tiles of {name} do not divide this shape", "run verify", is_error=False)
