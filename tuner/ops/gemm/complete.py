"""The bf16 and 8-bit operations as they are registered: with aiter's libraries, checks and proofs."""

from collections.abc import Collection, Iterator

from tuner.ops.finding import MERGE, Finding
from tuner.ops.gemm.a8w8 import operations
from tuner.ops.gemm.a8w8.tables import EightBitShape
from tuner.ops.gemm.bf16 import operation
from tuner.ops.gemm.native.operation import NativeGemm


class Bf16(NativeGemm, operation.Bf16):
    def check_columns(self, columns: Collection[str], origin: str) -> Iterator[Finding]:
        if "gfx" not in columns:
            yield Finding(origin, "without gfx, only aiter releases before v0.1.16 read the table", MERGE, False)
        yield from super().check_columns({*columns, "gfx"}, origin)


class Blockscale(NativeGemm, operations.Blockscale):
    pass


class BlockscaleBpreshuffle(NativeGemm, operations.BlockscaleBpreshuffle):
    pass


class Bpreshuffle(NativeGemm, operations.Bpreshuffle):
    def has_sound_default(self, shape: EightBitShape) -> bool:
        return shape.is_int8 or (shape.k >= 192 and shape.k % 64 == 0)  # CK's heuristic raises for any other K


class A8w8(NativeGemm, operations.A8w8):
    pass


GEMMS = (Bf16(), Blockscale(), BlockscaleBpreshuffle(), Bpreshuffle(), A8w8())
