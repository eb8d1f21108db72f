"""aiter's MXFP4 Triton GEMMs, which engines use for decode. No row of aiter's CSV can name them."""

from itertools import product

from tuner.core.candidate import Candidate
from tuner.ops import triton_limits as limits
from tuner.ops.family import Launcher, Space
from tuner.ops.gemm.a4w4.table import A4W4_TABLE, A4w4Shape
from tuner.ops.gemm.aiter_triton_family import KEYS, AiterTriton, Fp4Op


class _Fp4Triton(AiterTriton[A4w4Shape]):
    table = A4W4_TABLE
    parameters = KEYS
    config_pattern = "*GEMM-A*WFP4*-N=*.json"
    triton_op: Fp4Op

    def takes(self, shape: A4w4Shape) -> bool:
        return not (self.triton_op.preshuffled and shape.k % 256)

    def candidates(self, shape: A4w4Shape, space: Space) -> list[Candidate]:
        op = self.triton_op
        if not self.takes(shape):
            return []
        tiles_m = [op.fitted({"BLOCK_SIZE_M": tile}, shape.m)["BLOCK_SIZE_M"] for tile in space["BLOCK_SIZE_M"]]
        tiles_n = limits.useful_tiles(space["BLOCK_SIZE_N"], shape.n)
        space = {
            **space,
            "BLOCK_SIZE_M": limits.useful_tiles(list(set(tiles_m)), shape.m),
            # The preshuffled kernels read past the weights unless the tiles fit them exactly.
            "BLOCK_SIZE_N": [n for n in tiles_n if not op.preshuffled or (n >= 32 and shape.n % n == 0)],
        }
        others = [key for key in KEYS if key not in ("BLOCK_SIZE_K", "NUM_KSPLIT")]
        found: dict[Candidate, None] = {}
        for (block_k, splits), values in product(
            self._k_splits(shape, space), product(*map(space.__getitem__, others))
        ):
            p = {**dict(zip(others, values, strict=True)), "BLOCK_SIZE_K": block_k, "NUM_KSPLIT": splits}
            block_m, block_n, warps = (int(p[key]) for key in ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "num_warps"))
            if shape.m <= block_m:
                p["GROUP_SIZE_M"] = 1  # there is one row of tiles to group
            if limits.fits_registers(self.machine.device, block_m, block_n, block_k, warps, scaled=1):
                found[Candidate.of(self.name, p)] = None
        return list(found)

    def _k_splits(self, shape: A4w4Shape, space: Space) -> list[tuple[int, int]]:
        """Returns one request for each K tile and split count that aiter can be made to launch."""
        requests: dict[tuple[int, int], tuple[int, int]] = {}
        for request in product(sorted(map(int, space["BLOCK_SIZE_K"])), sorted(map(int, space["NUM_KSPLIT"]))):
            block_k, splits = launched = self.triton_op.normalise(self.tree, shape.k, *request)
            fits = not self.triton_op.preshuffled or (block_k >= 256 and shape.k % block_k == 0)
            if fits and limits.partials_are_affordable(shape.m * shape.n, splits):
                is_stable = self.triton_op.normalise(self.tree, shape.k, *launched) == launched
                requests.setdefault(launched, launched if is_stable else request)
        return list(requests.values())

    def bind(self, shape: A4w4Shape, candidate: Candidate) -> Launcher:
        from tuner.ops.gemm.a4w4.triton_calls import triton_launcher

        return triton_launcher(self.triton_op, self.config_of(candidate, self.tree), self.machine.device)


class A16wfp4Preshuffle(_Fp4Triton):
    name = "aiter_triton_a16wfp4_preshuffle"
    triton_op = Fp4Op("gemm_a16wfp4", "gemm_a16wfp4_preshuffle", "GEMM-A16WFP4_PRESHUFFLED", True, quantises=True)


class Afp4wfp4(_Fp4Triton):
    name = "aiter_triton_afp4wfp4"
    triton_op = Fp4Op("gemm_afp4wfp4", "gemm_afp4wfp4", "GEMM-AFP4WFP4", preshuffled=False)


class Afp4wfp4Preshuffle(_Fp4Triton):
    name = "aiter_triton_afp4wfp4_preshuffle"
    triton_op = Fp4Op("gemm_afp4wfp4", "gemm_afp4wfp4_preshuffle", "GEMM-AFP4WFP4_PRESHUFFLED", preshuffled=True)
