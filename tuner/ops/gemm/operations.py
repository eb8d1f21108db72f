"""The operations of the bf16 table and the four 8-bit ones, whose rows name a library."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from tuner.core.candidate import Candidate, Value
from tuner.core.shape import Shape
from tuner.core.table import TableFormat, Trial
from tuner.ops.family import Family, Launcher
from tuner.ops.finding import MERGE, Finding
from tuner.ops.gemm.a8w8.families import (
    TorchA8w8,
    TorchBlockscale,
    TorchBlockscaleBpreshuffle,
    TorchBpreshuffle,
    TritonA8w8,
    TritonBlockscale,
    TritonBlockscalePreshuffle,
)
from tuner.ops.gemm.a8w8.tables import (
    A8W8_TABLE,
    BLOCKSCALE_BPRESHUFFLE_TABLE,
    BLOCKSCALE_TABLE,
    BPRESHUFFLE_TABLE,
    A8w8Shape,
    BlockscaleBpreshuffleShape,
    BlockscaleShape,
    BpreshuffleShape,
    EightBitShape,
    RowScaledShape,
)
from tuner.ops.gemm.bf16.families import TorchBf16, TritonA16w16
from tuner.ops.gemm.bf16.table import BF16_TABLE, Bf16Shape, bf16_operands
from tuner.ops.gemm.native import asm, ck, flydsl, opus, plain
from tuner.ops.gemm.native.checks import library_findings, libtype_of, mended
from tuner.ops.gemm.native.family import MOST_SLICES, LibraryFamily
from tuner.ops.gemm.native.hipblaslt import Bf16Hipblaslt
from tuner.ops.gemm.operation import gemm_header_findings, gemm_log, gemm_sources, under_row
from tuner.ops.gemm.shape import FP8, FP8_FNUZ, FP16, FP32, INT8
from tuner.ops.gemm.unpacked_triton import UnpackedTriton
from tuner.ops.operation import AiterOp, Operand, Operation, RowRules, imported_on_call, rate_cells
from tuner.ops.profiles import outcome_of, profile_rows
from tuner.support.csv_files import CsvFile
from tuner.support.errors import InputError


def _operation(
    table: TableFormat,
    families: tuple[type[Family], ...],
    examples: tuple[Shape, ...],
    operands: Callable[[Any], Sequence[Operand]],
    case: Callable[..., Any],
    logged_types: Callable[[Any], str] = lambda shape: "",
    has_sound_default: Callable[[Any], bool] = lambda shape: True,
) -> Operation:
    libraries = tuple(kind for kind in families if issubclass(kind, LibraryFamily))
    files = [file for kind in families if issubclass(kind, UnpackedTriton) for file in kind.triton_op.files]
    files += [file for library in libraries for file in library.catalogue.files]
    return Operation(
        table,
        f"{table.op} GEMM",
        families,
        examples,
        operands,
        case,
        gemm_log(table, logged_types),
        partial(_measured_cells, table),
        gemm_sources(table),
        RowRules(
            partial(library_findings, libraries), partial(_header_findings, table), mended=partial(mended, libraries)
        ),
        AiterOp(
            files=tuple(dict.fromkeys(files)),
            public=_public,
            under_row=partial(under_row, table, _public),
            launched=partial(imported_on_call("tuner.ops.gemm.native.proof", "launched"), table),
            has_sound_default=has_sound_default,
            read_profile=partial(_read_profile, table, {library.libtype: library for library in libraries}),
        ),
    )


def _public(shape: Any) -> Launcher:
    from tuner.ops.gemm.native.calls import public

    return public(shape, MOST_SLICES)


def _error_column(table: TableFormat) -> str:
    return "errRatio" if "errRatio" in table.columns else "err_ratio"


def _measured_cells(table: TableFormat, shape: Shape, us: float, err_ratio: float) -> dict[str, str]:
    work = shape.work()
    rates = rate_cells(us, work.flops, work.weight_bytes + work.activation_bytes)
    return {**rates, _error_column(table): str(round(err_ratio, 4))}


def _header_findings(table: TableFormat, columns: Collection[str], origin: str) -> Iterator[Finding]:
    if table.insists_on_gfx and "gfx" not in columns:
        yield Finding(origin, "without gfx, only aiter releases before v0.1.16 read the table", MERGE, False)
        columns = {*columns, "gfx"}
    yield from gemm_header_findings(columns, origin)


def _read_profile(
    fmt: TableFormat, libraries: Mapping[str, type[LibraryFamily]], file: CsvFile, err_ratio: float
) -> Iterator[Trial]:
    file.require(("cu_num", *fmt.shape_type.COLUMNS, *fmt.choice_columns, *fmt.integer_columns, "us", "kernelName"))
    runs = profile_rows(file, fmt.shape_type, (fmt.id_column, "splitK"), _error_column(fmt))
    for record, run in zip(file.records, runs, strict=True):
        libtype, (kernel_id, split) = libtype_of(record.cells, run.key.shape), run.integers.values()
        if libtype not in libraries:
            cause = f"{fmt.op} has no library type {libtype[:40]!r}"
            raise InputError(f"{file.path}:{record.line}: {cause}; mend the line, or delete it")
        choice: dict[str, Value] = {"kernelName": run.name or f"kernel {kernel_id}", "splitK": split}
        if libtype == "hipblaslt":  # aiter often records no name for these
            run, choice = run._replace(name=libtype), {"solidx": kernel_id}
        candidate = Candidate.of(libraries[libtype].name, choice)
        yield Trial(run.key, candidate, outcome_of([run], err_ratio), kernel_id=str(kernel_id))


def _bf16_types(shape: Bf16Shape) -> str:
    flags = f"bias={shape.bias}, scaleAB={shape.scaled}, bpreshuffle={shape.shuffled}"
    return f" dtype={shape.dtype!r} otype={shape.outdtype!r} {flags}"


BF16_GEMM = _operation(
    BF16_TABLE,
    (
        plain.Bf16Skinny,
        asm.Bf16Asm,
        flydsl.Bf16Flydsl,
        opus.Bf16Opus,
        plain.Bf16Torch,
        plain.Bf16Triton,
        Bf16Hipblaslt,
        TorchBf16,
        TritonA16w16,
    ),
    examples=(
        Bf16Shape(32, 64, 512),
        Bf16Shape(5, 40, 200, bias=True, dtype=FP16, outdtype=FP32),
        Bf16Shape(16, 64, 256, bias=True, dtype=FP8, scaled=True, shuffled=True),
    ),
    operands=bf16_operands,
    case=imported_on_call("tuner.ops.gemm.bf16.case", "Bf16Case"),
    logged_types=_bf16_types,
)


def _eight_bit_operands(shape: EightBitShape) -> Sequence[Operand]:
    """The activations are quantised already, as aiter's ops take them. Both matrices come as bytes."""
    x_scales, w_scales = shape.scale_sizes
    return (
        Operand("x", (shape.m, shape.k), "uint8"),
        Operand("w", (shape.n, shape.k), "uint8", is_weight=True),
        Operand("x_scale", x_scales, shape.scale_dtype),
        Operand("w_scale", w_scales, shape.scale_dtype, is_weight=True),
    )


_eight_bit = partial(
    _operation,
    operands=_eight_bit_operands,
    case=imported_on_call("tuner.ops.gemm.a8w8.case", "EightBitCase"),
    logged_types=lambda shape: f", q_dtype_w:{shape.q_dtype_w}" if isinstance(shape, RowScaledShape) else "",
)

BLOCKSCALE_GEMM = _eight_bit(
    BLOCKSCALE_TABLE,
    (ck.BlockscaleCk, ck.BlockscaleCkTile, TorchBlockscale, TritonBlockscale),
    (BlockscaleShape(32, 192, 512),),
)
BLOCKSCALE_BPRESHUFFLE_GEMM = _eight_bit(
    BLOCKSCALE_BPRESHUFFLE_TABLE,
    (
        ck.BlockscaleBpreshuffleCk,
        ck.BlockscaleBpreshuffleCkTile,
        asm.BlockscaleBpreshuffleAsm,
        opus.BlockscaleBpreshuffleOpus,
        plain.BlockscaleBpreshuffleTriton,
        TorchBlockscaleBpreshuffle,
        TritonBlockscalePreshuffle,
    ),
    (BlockscaleBpreshuffleShape(32, 256, 512),),
)
BPRESHUFFLE_GEMM = _eight_bit(
    BPRESHUFFLE_TABLE,
    (ck.BpreshuffleCk, ck.BpreshuffleCkTile, flydsl.BpreshuffleFlydsl, asm.BpreshuffleAsm, TorchBpreshuffle),
    tuple(BpreshuffleShape(32, 64, 512, dtype) for dtype in (FP8, INT8, FP8_FNUZ)),
    # CK's heuristic raises for any other K.
    has_sound_default=lambda shape: shape.is_int8 or (shape.k >= 192 and shape.k % 64 == 0),
)
A8W8_GEMM = _eight_bit(
    A8W8_TABLE,
    (ck.A8w8Ck, TorchA8w8, TritonA8w8),
    (A8w8Shape(32, 64, 512, FP8_FNUZ), A8w8Shape(5, 40, 200, INT8)),
)
