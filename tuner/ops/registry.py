"""The operations that we handle, and what has to ask all of them."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from tuner.aiter.imported import forget_rows, forget_table_paths
from tuner.core.machine import Machine
from tuner.core.merge import CONFIGS
from tuner.core.shape import OP_COLUMN, Shape
from tuner.core.table import Key, parse_key
from tuner.ops.engine_files import EngineFamily, engine_family
from tuner.ops.engine_moe.family import SGLANG_MOE, VLLM_MOE
from tuner.ops.family import Family
from tuner.ops.gemm.a4w4.operation import A4W4_GEMM
from tuner.ops.gemm.batched.operation import BATCHED_GEMM
from tuner.ops.gemm.operations import (
    A8W8_GEMM,
    BF16_GEMM,
    BLOCKSCALE_BPRESHUFFLE_GEMM,
    BLOCKSCALE_GEMM,
    BPRESHUFFLE_GEMM,
)
from tuner.ops.moe.operation import FUSED_MOE
from tuner.ops.operation import Operation
from tuner.support.csv_files import Cells
from tuner.support.errors import InputError

OPERATIONS: dict[str, Operation] = {
    op.name: op
    for op in (
        A4W4_GEMM,
        FUSED_MOE,
        BF16_GEMM,
        BLOCKSCALE_GEMM,
        BLOCKSCALE_BPRESHUFFLE_GEMM,
        BPRESHUFFLE_GEMM,
        A8W8_GEMM,
        BATCHED_GEMM,
        VLLM_MOE,
        SGLANG_MOE,
    )
}


def operations() -> list[Operation]:
    return list(OPERATIONS.values())


def aiter_operations() -> list[Operation]:
    """Returns those whose table aiter reads."""
    return [op for op in operations() if op.table.is_aiters]


def engine_families() -> list[type[EngineFamily]]:
    return list(filter(None, map(engine_family, operations())))


def engine_identities(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns `EngineFiles.identity` of each engine that is installed."""
    found = (family.files for family in engine_families())
    return {files.engine: identity for files in found if (identity := files.identity(files.own_folder(variables)))}


def op_of(shape: Shape) -> Operation:
    return OPERATIONS[shape.OP]


def op_named(name: str) -> Operation:
    """Returns the operation that a user names, or InputError."""
    if name.lower() not in OPERATIONS:
        raise InputError(f"no operation is called {name[:40]}; there are {', '.join(OPERATIONS)}")
    return OPERATIONS[name.lower()]


def sole(ops: Collection[Operation]) -> Operation | None:
    """Returns the operation, where the user has named just one."""
    return next(iter(ops)) if len(set(ops)) == 1 else None


def bare_operations() -> list[Operation]:
    """Returns those that sizes alone stand for."""
    return [op for op in operations() if op.table.shape_type.IS_BARE]


def family_types() -> tuple[type[Family], ...]:
    return tuple(family for op in operations() for family in op.families)


def families_on(machine: Machine, types: Sequence[type[Family]] | None = None) -> dict[str, Family]:
    return {family.name: family(machine) for family in types or family_types()}


def shape_columns(shapes: Iterable[Shape] | None = None) -> list[str]:
    """Returns the columns that our own files need for these shapes, or for any."""
    known = dict.fromkeys([OP_COLUMN, *(column for op in operations() for column in op.table.shape_type.COLUMNS)])
    if shapes is None:
        return list(known)
    used = {column for shape in shapes for column in shape.stored_cells()}
    return [column for column in known if column in used]


def stored_shape(cells: Cells) -> Shape:
    """Returns the shape of a row in a file that holds several operations side by side. Raises ValueError."""
    if cells.get(OP_COLUMN):
        shape_type = op_named(cells[OP_COLUMN]).table.shape_type
    else:
        bare = [op.table.shape_type for op in bare_operations()]
        shape_type = max(
            bare, key=lambda kind: (sum(bool(cells.get(size)) for size in kind.SIZES), kind.SIZES[0] in cells)
        )
    if missing := [column for column in shape_type.SIZES if column not in cells]:
        raise ValueError(f"missing column {', '.join(missing)}")
    return shape_type.from_cells(cells)


def stored_key(cells: Cells) -> Key:
    """Is the inverse of `Key.stored_cells`. Raises ValueError."""
    return parse_key(cells, stored_shape(cells))


def aiter_files() -> list[str]:
    """Returns patterns of all that the operations read in aiter's tree."""
    tables = (op.table for op in aiter_operations())
    patterns = [pattern for fmt in tables for pattern in (fmt.loader, f"{CONFIGS}/**/*{fmt.stem}*.csv")]
    return [*patterns, *(pattern for op in operations() for pattern in op.aiter.files)]


def forget_tables() -> None:
    """Makes an aiter that is already imported read its variables and tables again."""
    forget_table_paths()
    for op in aiter_operations():
        forget_rows(op.table.loader)
