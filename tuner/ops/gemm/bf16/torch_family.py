from tuner.candidate import Candidate
from tuner.csv_files import Cells
from tuner.ops.family import Launcher, Space
from tuner.ops.gemm.bf16.table import BF16_TABLE, Bf16Shape
from tuner.ops.gemm.torch_family import TorchFamily

_LINEAR = Candidate.of("torch_bf16", {"method": "linear"})


class TorchBf16(TorchFamily[Bf16Shape]):
    """torch's own GEMM. Its row is the one that aiter writes for the library type `torch`."""

    name = _LINEAR.family
    table = BF16_TABLE

    def candidates(self, shape: Bf16Shape, space: Space) -> list[Candidate]:
        return [_LINEAR]

    def default(self, shape: Bf16Shape) -> Candidate:
        return _LINEAR

    def bind(self, shape: Bf16Shape, candidate: Candidate) -> Launcher:
        from tuner.ops.gemm.bf16.calls import torch_launcher

        return torch_launcher(shape)

    def to_cells(self, candidate: Candidate) -> dict[str, str]:
        return {"libtype": "torch", "solidx": "0", "splitK": "0", "kernelName": "native"}

    def from_cells(self, cells: Cells) -> Candidate | None:
        return _LINEAR if cells["libtype"] == "torch" else None
