"""What can be wrong with the rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from tuner.aiter.tree import AiterTree
from tuner.csv_files import number
from tuner.ops.finding import RETUNE, Finding, unjudged
from tuner.ops.moe.catalogue.kernel import FP8_OF, MoeTypes
from tuner.ops.moe.choice import Choice, can_be_pinned, is_replaced, takes_cktile_path
from tuner.ops.moe.kernel_checks import kernel_findings
from tuner.ops.moe.profiles import MOST_SOUND_ERR
from tuner.ops.moe.serving import looks_parallel
from tuner.ops.moe.shape import MoeShape, pad_tokens
from tuner.ops.moe.table import MOE_TABLE
from tuner.tables.shipped import shipped_paths
from tuner.tables.table import Key, Row, Table, read_table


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
    """Rows that differ from an earlier one only in their activation."""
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
    """A row that padding never reaches. Beside the padded row, it only warns."""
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
        yield Finding(
            row.origin, f"older aiter releases hide a row with _tag = {cells['_tag']}", "clear it", bool(tree)
        )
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
        yield Finding(row.origin, cause, RETUNE, is_error=False)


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
