"""What every family of aiter's Triton GEMMs does alike: where it runs, its stock configuration and its files."""

from abc import abstractmethod
from collections.abc import Mapping

from tuner.aiter.tree import AiterTree
from tuner.candidate import Candidate
from tuner.ops import triton_limits as limits
from tuner.ops.family import FileFamily, Space
from tuner.ops.gemm.aiter_triton.catalogue import BORROWED_GFX, Config, TritonOp, to_config, to_params
from tuner.ops.gemm.shape import Gemm

ALLOWED: Space = {
    "BLOCK_SIZE_M": (4, 8, *limits.TILES_M),
    "BLOCK_SIZE_N": limits.TILES_N,
    "BLOCK_SIZE_K": (128, *limits.TILES_K),
    "GROUP_SIZE_M": range(1, 65),
    "num_warps": limits.WARPS,
    "num_stages": limits.STAGES,
    "waves_per_eu": range(9),
    "matrix_instr_nonkdim": (16, 32),
    "cache_modifier": ("none", ".cg"),
    "NUM_KSPLIT": limits.SPLITS,
}


class AiterTriton(FileFamily[Gemm]):
    """A candidate is a configuration. It reaches a server through a JSON file, since no row can hold one."""

    allowed = ALLOWED
    compiles = True
    triton_op: TritonOp
    implied: Config = {}  # what a key that a file leaves out comes to

    def unavailable(self) -> str | None:
        gfx = self.machine.device.gfx
        if gfx not in self.devices and not gfx.startswith("sm"):
            return f"needs a {', '.join(self.devices)} or NVIDIA GPU, and this is {gfx}"
        if fault := self._aiter_fault():
            return fault
        if self.triton_op.function not in self.tree.capabilities.triton.functions:
            return f"this aiter has no {self.triton_op.function}"
        if self.is_opt_in and not self.tree.capabilities.triton.imports_without_rocm:
            return "this aiter is too old to import without ROCm"
        return None

    @property
    def is_opt_in(self) -> bool:
        return not self.machine.device.is_amd

    @abstractmethod
    def takes(self, shape: Gemm) -> bool:
        """Whether the kernel is right for these sizes in any configuration."""

    def configured(self, shape: Gemm) -> Candidate | None:
        """aiter has no files for NVIDIA, where those of gfx950 stand for its stock."""
        device = self.machine.device
        if not self.does(shape) or not self.takes(shape):
            return None
        config = self.triton_op.installed_config(self.tree, shape, device.gfx if device.is_amd else BORROWED_GFX)
        if not config or set(self.parameters) - {*self.implied, *config}:
            return None
        return Candidate.of(self.name, to_params(self.implied | config, self.parameters))

    @classmethod
    def config_of(cls, candidate: Candidate, tree: AiterTree) -> Config:
        """As this aiter's files hold it."""
        return to_config(candidate, cls.parameters)

    @classmethod
    def config_name(cls, shape: Gemm, tree: AiterTree, gfx: str) -> str:
        return cls.triton_op.file_for(tree, shape.n, shape.k, gfx)

    @classmethod
    def config_files(cls, tuned: Mapping[Gemm, Candidate], tree: AiterTree, gfx: str = BORROWED_GFX) -> dict[str, str]:
        layers: dict[tuple[int, int], dict[int, Config]] = {}
        for shape, candidate in tuned.items():
            layers.setdefault((shape.n, shape.k), {})[shape.m] = cls.config_of(candidate, tree)
        op = cls.triton_op
        return {
            op.file_for(tree, n, k, gfx): op.layer_file(tree, n, k, configs, gfx) for (n, k), configs in layers.items()
        }
