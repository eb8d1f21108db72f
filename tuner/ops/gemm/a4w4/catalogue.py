"""The a4w4 GEMM kernels that an aiter tree holds."""

from dataclasses import dataclass
from functools import cache

from tuner.aiter.definitions import load_definitions
from tuner.aiter.tree import AiterTree
from tuner.csv_files import read_csv
from tuner.ops.gemm.a4w4.table import A4W4_TABLE
from tuner.tables.shipped import shipped_table
from tuner.tables.table import Key, Row

_CK = "csrc/ck_gemm_a4w4_blockscale/gemm_a4w4_blockscale_common.py"
CK_MODULE = "module_gemm_a4w4_blockscale"
_ASM = "hsa/gfx950/f4gemm/f4gemm_bf16_per1x32Fp4.csv"


@dataclass(frozen=True)
class GemmKernel:
    id: int
    name: str
    tile_m: int
    tile_n: int
    tile_k: int  # in elements
    splits: bool  # whether it honours splitK


def is_asm(kernel_name: str) -> bool:
    return "_ZN" in kernel_name


def is_opus(kernel_name: str) -> bool:
    return kernel_name.startswith("opus_a4w4_")


def has_opus(tree: AiterTree) -> bool:
    return tree.mentions(A4W4_TABLE.loader, "opus_a4w4_")


def ck_kernels(tree: AiterTree) -> dict[str, GemmKernel]:
    return _read(tree, is_of_asm=False)[0]


def asm_kernels(tree: AiterTree) -> dict[str, GemmKernel]:
    return _read(tree, is_of_asm=True)[0]


def catalogue_fault(tree: AiterTree, is_of_asm: bool) -> str:
    """Why a catalogue that this aiter has cannot be read."""
    return _read(tree, is_of_asm=is_of_asm)[1]


@cache
def _read(tree: AiterTree, is_of_asm: bool) -> tuple[dict[str, GemmKernel], str]:
    try:
        return (_read_asm if is_of_asm else _read_ck)(tree), ""
    except Exception as error:  # we run aiter's code here, and a later release can change it in any way
        return {}, f"{type(error).__name__}: {error}"


def _read_ck(tree: AiterTree) -> dict[str, GemmKernel]:
    if not tree.path(_CK).is_file():
        return {}
    return {
        # CK counts K in bytes of two values each.
        k.name: GemmKernel(index, k.name, k.MPerBLOCK, k.NPerBLOCK, 2 * k.KPerBLOCK, splits=True)
        for index, k in load_definitions(tree.path(_CK), ["kernels_list"])["kernels_list"].items()
    }


def _read_asm(tree: AiterTree) -> dict[str, GemmKernel]:
    """Those for preshuffled weights. An id is only a label, numbered on from the CK kernels as aiter does."""
    if not tree.path(_ASM).is_file():
        return {}
    file = read_csv(tree.path(_ASM), ("tile_M", "tile_N", "splitK", "bpreshuffle", "knl_name"))
    listed = sorted(
        (int(cells["tile_M"]), int(cells["tile_N"]), cells["knl_name"], cells["splitK"] == "1")
        for cells in (record.cells for record in file.records)
        if cells["bpreshuffle"] == "1"
    )
    return {
        name: GemmKernel(index, name, tile_m, tile_n, 256, splits)
        for index, (tile_m, tile_n, name, splits) in enumerate(listed, start=len(ck_kernels(tree)) + 1)
    }


def ck_goes_by_name(tree: AiterTree) -> bool:
    """Whether a CK row acts through its name, not through a shape map compiled from kernelId."""
    return tree.mentions(A4W4_TABLE.loader, r"kernelName=kernelName")


def unbuilt_effect(row: Row, tree: AiterTree) -> str | None:
    """What aiter does with a CK row until it is rebuilt: it builds only the kernels that its table names."""
    name, (by_key, names) = row.cells["kernelName"], _shipped_names(tree)
    if ck_goes_by_name(tree):
        return None if (*row.key[:2], name) in names else "raises an error"
    return None if by_key.get(row.key) == name else "silently runs another kernel"


@cache
def _shipped_names(tree: AiterTree) -> tuple[dict[Key, str], set[tuple[str, int, str]]]:
    by_key = {row.key: row.cells["kernelName"] for row in shipped_table(A4W4_TABLE, tree).rows}
    return by_key, {(key.gfx, key.cu_num, name) for key, name in by_key.items()}
