"""The kernels that are written in C++ or assembly: CK, CKTile, ASM and Opus."""

import inspect
import re
from collections.abc import Iterable, Iterator

from tuner.aiter.capabilities import OPUS_MOE_LISTS
from tuner.aiter.modules import Module, installed_names
from tuner.ops.catalogue import Catalogue, Source
from tuner.ops.moe.catalogue.kernel import WHOLE, MoeKernel, MoeTypes

_CK = "csrc/ck_gemm_moe_2stages_codegen/gemm_moe_ck2stages_common.py"
_CK_PREFIX = "moe_ck2stages_"
_CK_NAME = re.compile(r"moe_ck2stages_gemm([12])_\d+x(\d+)x\w+")
_CK_FORMATS = {"bf16": "b16", "fp8": "f8", "int8": "i8", "fp4": "fp4x2"}
# For each q_type, its number in aiter's enum and the formats that CK multiplies under it.
_CK_QUANTS = {
    "No": (0, ("bf16",)),
    "per_Tensor": (1, ("fp8", "int8")),
    "per_Token": (2, ("fp8", "int8")),
    "per_1x32": (3, ("fp4",)),
    "per_1x128": (4, ("fp8",)),
}
_OPUS_SECOND, _OPUS = OPUS_MOE_LISTS  # the second stages had a file of their own
_ASM_FORMATS = {"fp8": "Fp8", "int8": "Int8"}
_ASM_ACTIVATIONS = ("silu", "gelu")


def ck_modules(types: MoeTypes | None, names: Iterable[str]) -> list[Module]:
    """Returns the module that has to hold each of the CK kernels among these.

    It runs another kernel for a name it lacks.
    """
    if not types or types.a not in _CK_FORMATS or types.w not in _CK_FORMATS:
        return []
    held = (name for name in names if name.startswith(_CK_PREFIX))
    return [Module(_ck_pattern(types, "Splitk" in name), name, follows_table=False) for name in held]


def _ck_pattern(types: MoeTypes, is_split: bool) -> str:
    formats, stage = f"{_CK_FORMATS[types.a]}_{_CK_FORMATS[types.w]}", 1 if types.weighs_first else 2
    ending = f"{types.activation}_{types.quant.lower()}_mulWeightStage{stage}{'_splitk' if is_split else ''}"
    return f"module_moe_ck2stages_{formats}_*_{ending}"


def _ck_kernels(source: Source) -> Iterator[MoeKernel]:
    """A module that was built for several architectures holds other kernels than the source lists for this one."""
    types: MoeTypes = source.types
    quant, formats = _CK_QUANTS.get(types.quant, (0, ()))
    if types.a != types.w or types.a not in formats or (types.is_mx and types.gfx != "gfx950"):
        return
    for is_split in (False, True):
        built = installed_names(source.tree, _ck_pattern(types, is_split), _CK_PREFIX)
        if built is None:
            yield from (kernel for kernel in _ck_in_the_source(source, quant) if kernel.splits == is_split)
        for match in filter(None, map(_CK_NAME.fullmatch, sorted(built or ()))):
            if ("Splitk" in match[0]) == is_split:
                yield MoeKernel(match[0], int(match[1]), "ck", int(match[2]), splits=is_split)


def _ck_in_the_source(source: Source, quant: int) -> Iterator[MoeKernel]:
    types: MoeTypes = source.types
    found = source.defined(_CK, "get_gemm1_kernels_list", "get_gemm2_kernels_list")
    firsts, seconds = found["get_gemm1_kernels_list"], found["get_gemm2_kernels_list"]
    has_more = types.activation in source.tree.capabilities.code(_CK).strings and not types.is_mx
    if types.activation not in ("silu", "gelu") and not has_more:
        return
    common = (_CK_FORMATS[types.a], _CK_FORMATS[types.w], "b16", False, quant)
    first = (*common, types.activation, types.weighs_first, True)
    for instance in firsts(*first)[1].values():
        yield MoeKernel(instance.name, 1, "ck", instance.MPerBlock)
    if types.quant == "per_1x128" and "splitk" in inspect.signature(firsts).parameters:
        for instance in firsts(*first, splitk=True)[1].values():
            yield MoeKernel(instance.name, 1, "ck", instance.MPerBlock, splits=True)
    for instance in seconds(*common, not types.weighs_first, True)[1].values():
        yield MoeKernel(instance.name, 2, "ck", instance.MPerBlock)


def _cktile_kernels(source: Source) -> Iterator[MoeKernel]:
    """Yields CKTile's second stages, which can follow another backend's first. A row cannot name its first stage."""
    types: MoeTypes = source.types
    has_types = (types.gfx, types.a, types.w) == ("gfx950", "fp8", "fp4")
    if has_types and source.tree.capabilities.moe.has_cktile_second_stage:
        for block_m in (32, 64):
            yield MoeKernel(f"cktile_a8w4_bm{block_m}", 2, "cktile", block_m, inter_multiple=256)


def _asm_kernels(source: Source) -> Iterator[MoeKernel]:
    if source.types.a == source.types.w and source.types.activation in _ASM_ACTIVATIONS:
        yield from _asm_first_stages(source)
        yield from _asm_whole(source)


def _asm_first_stages(source: Source) -> Iterator[MoeKernel]:
    types: MoeTypes = source.types
    if types.a not in _ASM_FORMATS or types.is_mx:
        return
    blocks = "_blockscale" if types.quant == "per_1x128" else ""
    weighted = "_doweight" if types.weighs_first else ""
    name = f"fmoe_stage1_bf16_pertoken{_ASM_FORMATS[types.a]}{blocks}{weighted}_g1u1.csv"
    for row in _asm_rows(source, "fmoe_2stages", name):
        yield MoeKernel(row["knlname"], 1, "asm", int(row["tilem"]))


def _asm_whole(source: Source) -> Iterator[MoeKernel]:
    types: MoeTypes = source.types
    moe = source.tree.capabilities.moe
    quantisers = {
        ("per_Token", "fp8"): ("pertokenFp8",),
        ("per_Token", "int8"): ("pertokenInt8",),
        ("per_1x128", "fp8"): ("blockscaleFp8", "blockscaleBf16"),
        ("per_1x32", "fp4"): ("pertokenMXfp4",),
    }
    weighted = "_tkw1" if types.weighs_first else ""
    for quantiser in quantisers.get((types.quant, types.a), ()):
        name = f"{types.activation}/fmoe_bf16_{quantiser}_g1u1_{types.activation}{weighted}.csv"
        for row in _asm_rows(source, "fmoe", name):
            flat = int(row.get("flat") or 0)
            xbf16 = int(quantiser == "blockscaleBf16" or (types.is_mx and flat > 0))
            is_reachable = (not xbf16 or moe.has_asm_xbf16) and (not flat or moe.has_asm_flat)
            if is_reachable and not int(row["smf"]):  # the others take smoothing scales
                block_m, width = int(row["subgum"]), int(row["subgun"])
                yield MoeKernel(row["knlname"], WHOLE, "asm", block_m, inter_multiple=width, xbf16=xbf16, flat=flat)


def _asm_rows(source: Source, directory: str, name: str) -> list[dict[str, str]]:
    """A type may have no list. The directory of lists is always there."""
    lists = f"hsa/{source.gfx}/{directory}"
    if not source.tree.path(lists).is_dir():
        raise FileNotFoundError(f"there is no {source.tree.path(lists)}")
    return source.rows(f"{lists}/{name}") if source.tree.path(f"{lists}/{name}").is_file() else []


def _opus_kernels(source: Source) -> Iterator[MoeKernel]:
    types: MoeTypes = source.types
    if (types.gfx, types.a, types.w) != ("gfx950", "fp8", "fp4") or types.activation == "gelu":
        return
    if source.tree.capabilities.moe.has_opus_first_stage and not types.weighs_first:
        found = source.defined(_OPUS, "OPUS_A8W4_STAGE1_INSTANCES", "opus_a8w4_stage1_shape_requirements")
        for instance in found["OPUS_A8W4_STAGE1_INSTANCES"]:
            if needs := found["opus_a8w4_stage1_shape_requirements"](instance):
                steps, width = needs  # of 128 along model_dim; along inter_dim
                yield MoeKernel(instance.profile_name, 1, "opus", instance.block_m, 128 * steps, width, True)
    if source.tree.capabilities.moe.has_opus_second_stage:
        yield from _opus_second_stages(source)


def _opus_second_stages(source: Source) -> Iterator[MoeKernel]:
    file = _OPUS_SECOND if source.tree.path(_OPUS_SECOND).is_file() else _OPUS
    kernels = source.defined(file, "get_opus_a8w4_stage2_kernels")["get_opus_a8w4_stage2_kernels"]()
    for name, params in kernels.items():
        tiles = (params["sort_block_m"], params.get("kernel_block_n", 256), 128)
        yield MoeKernel(name, 2, "opus", *tiles)
        if source.tree.capabilities.moe.has_opus_layout:
            yield MoeKernel(name.replace("opus_moe2_", "opus_moe2_layout_", 1), 2, "opus_layout", *tiles)


CK = Catalogue("CK", (_CK,), _ck_kernels, prefixes=(_CK_PREFIX,))
CK_TILE = Catalogue("CKTile", (), _cktile_kernels, prefixes=("cktile_",))
ASM = Catalogue("ASM", ("hsa/gfx9*/fmoe/*/*.csv", "hsa/gfx9*/fmoe_2stages/*.csv"), _asm_kernels, prefixes=("_ZN",))
OPUS = Catalogue("Opus", (_OPUS, _OPUS_SECOND), _opus_kernels, prefixes=("opus_",))
