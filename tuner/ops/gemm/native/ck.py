"""CK and CKTile kernels."""

from collections.abc import Collection, Iterator
from functools import cached_property

from tuner.aiter.definitions import run_file
from tuner.core.candidate import Candidate
from tuner.core.shape import Shape
from tuner.ops.catalogue import Catalogue, Source
from tuner.ops.family import Launcher, Space
from tuner.ops.finding import RETUNE, Finding
from tuner.ops.gemm.a8w8.tables import (
    A8W8_TABLE,
    BLOCKSCALE_BPRESHUFFLE_TABLE,
    BLOCKSCALE_TABLE,
    BPRESHUFFLE_TABLE,
    BpreshuffleShape,
    EightBitShape,
)
from tuner.ops.gemm.family import CkModuleFamily, GemmKernel, choice_of, output_tiles
from tuner.ops.gemm.native.family import LibraryFamily, row_error
from tuner.ops.gemm.shape import EIGHT_BIT_LOADER
from tuner.support.csv_files import Cells

_MOST_LOG2_SLICES = 6
_MOST_GROUPS_PER_CU = 4  # slices are for filling the device, and beyond this it is full
# Each catalogue has its own words for the tile.
_TILE_FIELDS = (("MPerBLOCK", "NPerBLOCK", "KPerBLOCK"), ("MTile", "NTile", "KTile"), ("M_Tile", "N_Tile", "K_Tile"))


def _catalogue(
    directory: str, file: str, variable: str = "kernels_list", generator: str = "gen_instances"
) -> Catalogue[GemmKernel]:
    """Its files are the list, and the generator of the module. A kernel's traits are its tile."""
    files = (f"csrc/{directory}/{file}.py", f"csrc/{directory}/{generator}.py")

    def read(source: Source) -> Iterator[GemmKernel]:
        for index, instance in run_file(source.tree.path(files[0]), {"get_gfx": lambda: source.gfx})[variable].items():
            fields = next((fields for fields in _TILE_FIELDS if hasattr(instance, fields[0])), _TILE_FIELDS[0])
            yield GemmKernel(index, instance.name, tuple(getattr(instance, field) for field in fields))

    return Catalogue("CK", files, read)


class CkFamily(LibraryFamily[EightBitShape], CkModuleFamily[EightBitShape]):
    """splitK is the log2 of the number of slices."""

    allowed: Space = {"splitK": range(_MOST_LOG2_SLICES + 1)}
    unknown_kernel_effect = "aiter fails when it builds or launches the row"
    can_split = True

    def does(self, shape: Shape) -> bool:
        return super().does(shape) and not (isinstance(shape, BpreshuffleShape) and shape.is_int8)

    @cached_property
    def _is_built_from_ids(self) -> bool:
        return not self.tree.capabilities.builds_by_name(self.catalogue.files[1])

    @cached_property
    def _honours_split(self) -> bool:
        return self.can_split and self.capabilities.passes_split(self.public)

    def splits(self, kernel: GemmKernel, shape: EightBitShape) -> Collection[int]:
        if not self._honours_split:
            return (0,)
        tile_m, tile_n, tile_k = kernel.traits
        tiles, room = output_tiles(shape, tile_m, tile_n), _MOST_GROUPS_PER_CU * self.machine.device.cu_num
        return [0, *(s for s in range(1, _MOST_LOG2_SLICES + 1) if tiles << s <= room and tile_k << s < 2 * shape.k)]

    def slices(self, candidate: Candidate) -> int:
        return 1 << min(max(choice_of(candidate)[1], 0), _MOST_LOG2_SLICES)

    def chosen(self, cells: Cells) -> tuple[str, int]:
        """The name counts, since ids drift between releases. The id stands in where aiter builds from it alone."""
        name = cells["kernelName"]
        if name not in self.listing.by_name and self._is_built_from_ids:
            kernel = self.kernel_numbered(int(cells.get("kernelId", -1)))
            name = kernel.name if kernel else name
        return name, int(cells.get("splitK", 0)) if self._honours_split else 0

    def default(self, shape: EightBitShape) -> Candidate | None:
        return Candidate(self.name) if self.libtype == "ck" else None

    def bind(self, shape: EightBitShape, candidate: Candidate) -> Launcher:
        from tuner.ops.gemm.native.calls import through_tuning_module

        if not candidate.params:
            return super().bind(shape, candidate)
        name, split = choice_of(candidate)
        entry = f"{self.module.removeprefix('module_')}_tune"
        return through_tuning_module(shape, entry, self.kernel_named(name).id, split, self.slices(candidate))

    def row_findings(self, cells: Cells, shape: EightBitShape) -> Iterator[Finding]:
        name, split = self.chosen(cells)
        if not 0 <= split < shape.k.bit_length():
            yield row_error(
                f"splitK is the log2 of the number of slices here, and K = {shape.k} has no 2^{split} slices"
            )
        if self.can_split and cells["splitK"] != "0" and not split:
            yield Finding("", "this aiter passes no splitK to the kernel", RETUNE, is_error=False)
        if self._is_built_from_ids:
            built = self.kernel_numbered(int(cells.get("kernelId", -1)))
            if built is None or built.name != name:
                cause = f"this aiter builds the row from kernelId, which names {'another' if built else 'no'} kernel"
                yield Finding("", cause, f"write {self.kernel_named(name).id}")
            elif name != cells["kernelName"]:
                yield Finding("", f"this aiter builds the row from kernelId, which is {name}", RETUNE, False)


class A8w8Ck(CkFamily):
    name = "aiter_a8w8_ck"
    table = A8W8_TABLE
    libtype = "ck"
    catalogue = _catalogue("ck_gemm_a8w8", "gemm_a8w8_common")
    entries = (f"{EIGHT_BIT_LOADER}:gemm_a8w8_ck",)
    public = "gemm_a8w8_CK"
    module = "module_gemm_a8w8"


class BpreshuffleCk(CkFamily):
    name = "aiter_a8w8_bpreshuffle_ck"
    table = BPRESHUFFLE_TABLE
    libtype = "ck"
    catalogue = _catalogue("ck_gemm_a8w8_bpreshuffle", "gemm_a8w8_bpreshuffle_common")
    entries = (f"{EIGHT_BIT_LOADER}:gemm_a8w8_bpreshuffle_ck",)
    public = "gemm_a8w8_bpreshuffle"
    module = "module_gemm_a8w8_bpreshuffle"


class BpreshuffleCkTile(CkFamily):
    name = "aiter_a8w8_bpreshuffle_cktile"
    table = BPRESHUFFLE_TABLE
    libtype = "cktile"
    catalogue = _catalogue("cktile_gemm_a8w8_bpreshuffle", "gemm_a8w8_bpreshuffle_cktile_common")
    entries = (f"{EIGHT_BIT_LOADER}:gemm_a8w8_bpreshuffle_cktile",)
    public = "gemm_a8w8_bpreshuffle"
    module = "module_gemm_a8w8_bpreshuffle_cktile"

    def splits(self, kernel: GemmKernel, shape: EightBitShape) -> Collection[int]:
        return (0,)  # slices add to an output that nothing clears


class BlockscaleCk(CkFamily):
    name = "aiter_a8w8_blockscale_ck"
    table = BLOCKSCALE_TABLE
    libtype = "ck"
    catalogue = _catalogue("ck_gemm_a8w8_blockscale", "gemm_a8w8_blockscale_instance", "candidate_kernels_dict")
    entries = (f"{EIGHT_BIT_LOADER}:gemm_a8w8_blockscale_ck",)
    public = "gemm_a8w8_blockscale"
    module = "module_gemm_a8w8_blockscale"


class BlockscaleCkTile(CkFamily):
    name = "aiter_a8w8_blockscale_cktile"
    table = BLOCKSCALE_TABLE
    libtype = "cktile"
    catalogue = _catalogue(
        "ck_gemm_a8w8_blockscale",
        "gemm_a8w8_blockscale_cktile_instance",
        "candidate_kernels_cktile_dict",
        "gen_instances_cktile",
    )
    entries = (f"{EIGHT_BIT_LOADER}:gemm_a8w8_blockscale_cktile",)
    public = "gemm_a8w8_blockscale"
    module = "module_gemm_a8w8_blockscale_cktile"


class BlockscaleBpreshuffleCk(CkFamily):
    name = "aiter_a8w8_blockscale_bpreshuffle_ck"
    table = BLOCKSCALE_BPRESHUFFLE_TABLE
    libtype = "ck"
    catalogue = _catalogue("ck_gemm_a8w8_blockscale_bpreshuffle", "gemm_a8w8_blockscale_bpreshuffle_common")
    entries = (f"{EIGHT_BIT_LOADER}:gemm_a8w8_blockscale_bpreshuffle_ck",)
    public = "gemm_a8w8_blockscale_bpreshuffle"
    module = "module_gemm_a8w8_blockscale_bpreshuffle"
    can_split = False


class BlockscaleBpreshuffleCkTile(CkFamily):
    name = "aiter_a8w8_blockscale_bpreshuffle_cktile"
    table = BLOCKSCALE_BPRESHUFFLE_TABLE
    libtype = "cktile"
    catalogue = BlockscaleCkTile.catalogue
    entries = (f"{EIGHT_BIT_LOADER}:gemm_a8w8_blockscale_bpreshuffle_cktile",)
    public = "gemm_a8w8_blockscale_bpreshuffle"
    module = "module_gemm_a8w8_blockscale_bpreshuffle_cktile"
    can_split = False

    def splits(self, kernel: GemmKernel, shape: EightBitShape) -> Collection[int]:
        return () if kernel.name.endswith("_aqrm") else (0,)  # it reads scales by rows, and here they come by columns
