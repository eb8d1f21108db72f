"""What can be wrong with one MoE row."""

import re
from collections.abc import Iterator

from tuner.aiter.moe_catalogue import needs_flydsl_off, stage_kernels
from tuner.aiter.tree import MOE_OP, AiterTree
from tuner.checks.finding import Finding
from tuner.checks.gemm_rows import RETUNE
from tuner.shapes import MoeShape
from tuner.shapes.padding import pad_tokens
from tuner.tables.table import Row, Table

_CK_TILE = re.compile(r"moe_ck2stages_gemm\d_\d+x(\d+)x")
_FLYDSL_TILE = re.compile(r"flydsl_moe\d_\w*?_t(\d+)x\w*?(?:_sbm(\d+)\w*)?$")
_SWIZZLE = re.compile(r"_xcd\d+")  # any of these kernels can take one
_KNOWN_PREFIXES = ("moe_ck2stages_", "flydsl_", "cktile", "opus_", "_ZN")


def unreachable_findings(table: Table, tree: AiterTree | None) -> Iterator[Finding]:
    """Only a warning where the padded count has a row too, or the type is not ours: aiter ships both."""
    for row in table.rows:
        shape = row.key.shape
        assert isinstance(shape, MoeShape)
        if (padded := (tree.pad_tokens if tree else pad_tokens)(shape.token)) != shape.token:
            is_served = row.key._replace(shape=shape.with_batch(padded)) in table.by_key
            cause = f"token = {shape.token} is never looked up: aiter pads it to {padded}"
            remedy = "delete the row" if is_served else f"tune token = {padded}"
            yield Finding(row.origin, cause, remedy, not is_served and not shape.foreign_types())


def moe_findings(row: Row, tree: AiterTree | None) -> Iterator[Finding]:
    shape, cells = row.key.shape, row.cells
    assert isinstance(shape, MoeShape)
    if cells.get("_tag") and not row.key.fallback and not (tree and tree.mentions(MOE_OP, r'!= "flydsl_fallback"')):
        yield Finding(
            row.origin, f"older aiter releases hide a row with _tag = {cells['_tag']}", "clear it", bool(tree)
        )
    if shape.foreign_types() or row.key.gfx != "gfx950" or cells.get("run_1stage", "0") != "0":
        return  # the rest is known only for SiLU with FP4 activations and weights, in two stages

    if needs_flydsl_off(row) and (tree is None or tree.forces_flydsl):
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
