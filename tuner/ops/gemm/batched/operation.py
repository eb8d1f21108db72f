"""The two batched GEMMs whose files the engines are seen to read."""

from collections import Counter
from collections.abc import Mapping
from importlib import import_module
from itertools import product
from typing import Any

from tuner.aiter.imported import module_name
from tuner.aiter.tree import TRITON_CONFIGS, AiterTree
from tuner.core.candidate import Candidate
from tuner.core.shape import Shape
from tuner.ops import triton_limits as limits
from tuner.ops.family import Heads, Launcher, Space
from tuner.ops.gemm.aiter_triton_family import ALLOWED, BORROWED_GFX, KEYS, AiterTriton, Config, import_function
from tuner.ops.gemm.batched.shape import FP8, MXFP4, BatchedShape, batched_operands
from tuner.ops.gemm.unpacked_triton import AMD_OPTIONS, UnpackedOp, UnpackedTriton
from tuner.ops.operation import NO_LOG, AiterOp, Operation, imported_on_call, own_table
from tuner.quant.sizes import SCALE_BLOCK, fp8_of

_FOLDER, _KERNELS = "aiter/ops/triton/gemm/batched", "aiter/ops/triton/_triton_kernels/gemm/batched"
_FP8_GEMM = "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant"


class BatchedOp(UnpackedOp):
    @property
    def kernel_file(self) -> str:
        return f"{_KERNELS}/{self.module}.py"

    def is_in(self, tree: AiterTree) -> bool:
        """Before v0.1.15, the MXFP4 files have another name."""
        files = f"{self.folder}/{self.module}.py", f"{TRITON_CONFIGS}/{self._default_file(tree, BORROWED_GFX)}"
        return all(tree.path(file).is_file() for file in (*files, self.kernel_file))


class BatchedTriton(AiterTriton[BatchedShape]):
    table = own_table(BatchedShape)
    allowed: Space = {**ALLOWED, "kpack": (1, 2)}
    implied = UnpackedTriton.implied
    triton_op: BatchedOp
    weights: str

    def does(self, shape: Shape) -> bool:
        return isinstance(shape, BatchedShape) and shape.weights == self.weights

    def takes(self, shape: BatchedShape) -> bool:
        return True

    def default(self, shape: BatchedShape) -> Candidate | None:
        return self.configured(shape)

    def candidates(self, shape: BatchedShape, space: Space) -> list[Candidate]:
        sizes = {"BLOCK_SIZE_M": shape.m, "BLOCK_SIZE_N": shape.n, "BLOCK_SIZE_K": shape.k}
        choices = {key: limits.useful_tiles(v, sizes[key]) if key in sizes else v for key, v in space.items()}
        listed = (Candidate.of(self.name, dict(zip(choices, each, strict=True))) for each in product(*choices.values()))
        return [candidate for candidate in listed if self._fits(shape, candidate.integers())]

    def _fits(self, shape: BatchedShape, tile: Mapping[str, int]) -> bool:
        m, n, k = tile["BLOCK_SIZE_M"], tile["BLOCK_SIZE_N"], tile.get("BLOCK_SIZE_K", SCALE_BLOCK)
        tile_bytes, warps = k * (2 * m + n * shape.element_bytes[1]), tile["num_warps"]
        is_distinct = tile["GROUP_SIZE_M"] == 1 or shape.m > m  # groups reorder the rows of tiles
        return is_distinct and limits.fits_plainly(self.machine.device, m * n, tile_bytes, warps, tile["num_stages"])

    @classmethod
    def config_of(cls, candidate: Candidate, tree: AiterTree) -> Config:
        return {key: value for key, value in super().config_of(candidate, tree).items() if (key, value) != ("kpack", 1)}

    @classmethod
    def config_files(
        cls, tuned: Mapping[BatchedShape, Candidate], tree: AiterTree, gfx: str = BORROWED_GFX
    ) -> dict[str, str]:
        """A file's name lacks the number of heads, so one that was tuned for several numbers is withheld."""
        layers = Counter((n, k) for n, k, _ in {shape.sizes[1:] for shape in tuned})
        return super().config_files({s: c for s, c in tuned.items() if layers[s.n, s.k] == 1}, tree, gfx)

    @classmethod
    def heads(cls, shape: BatchedShape) -> Heads:
        return Heads(shape.heads, module_name(cls.triton_op.kernel_file))

    @classmethod
    def called_shape(cls, call: Mapping[str, Any], gfx: str) -> Shape:
        given = call["entry"]
        if given.get("bias") or given.get("group_size", SCALE_BLOCK) != SCALE_BLOCK:
            raise ValueError(f"it has a bias, or other groups than of {SCALE_BLOCK}")
        weights = [value for value in given.values() if isinstance(value, dict)][1]
        m, n, k = (call["args"][name] for name in "MNK")
        return BatchedShape(m, n, k, weights["size"][0], cls.weights)

    def bind(self, shape: BatchedShape, candidate: Candidate) -> Launcher:
        device, config = self.machine.device, self.config_of(candidate, self.tree)
        config = {key: value for key, value in config.items() if device.is_amd or key not in AMD_OPTIONS}
        function = import_function(self.triton_op, device)
        dtype = getattr(import_module("torch"), fp8_of(device.gfx) if self.weights == FP8 else "uint8")

        def run(x: Any, w: Any, w_scale: Any) -> Any:
            return function(x.transpose(0, 1), w.view(dtype), w_scale, transpose_bm=True, config=dict(config)).flatten(
                1
            )

        return Launcher(run, ((None,),))


class BatchedFp8(BatchedTriton):
    name, weights, devices = "aiter_triton_bmm_fp8", FP8, ("gfx950", "gfx942")
    parameters = (*(key for key in KEYS if key not in ("BLOCK_SIZE_K", "NUM_KSPLIT")), "kpack")
    triton_op = BatchedOp(_FP8_GEMM, _FP8_GEMM, _FP8_GEMM.upper().replace("GEMM_A8W8_", "GEMM-A8W8-"), folder=_FOLDER)
    config_pattern = f"*{triton_op.config_name}-N=*.json"


class BatchedMxfp4(BatchedTriton):
    name, weights = "aiter_triton_bmm_mxfp4", MXFP4
    parameters = KEYS
    triton_op = BatchedOp("batched_gemm_a16wfp4", "batched_gemm_a16wfp4", "BATCHED_GEMM-A16WFP4", folder=_FOLDER)
    config_pattern = f"*{triton_op.config_name}-N=*.json"


BATCHED_GEMM = Operation(
    BatchedTriton.table,
    "batched GEMM",
    (BatchedFp8, BatchedMxfp4),
    (BatchedShape(5, 64, 256, 2), BatchedShape(5, 64, 256, 2, MXFP4)),
    batched_operands,
    imported_on_call("tuner.ops.gemm.batched.case", "BatchedCase"),
    NO_LOG,
    aiter=AiterOp(files=(*BatchedFp8.triton_op.files, *BatchedMxfp4.triton_op.files)),
)
