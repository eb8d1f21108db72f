"""The configurations of each engine's Triton MoE, and the operations that they make."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from tuner.core.candidate import Candidate
from tuner.core.machine import Device, Machine, parse_device
from tuner.core.table import Key
from tuner.ops import triton_limits as limits
from tuner.ops.engine_files import SGLANG, VLLM, Config, EngineFamily, file_with, read_steps, steps_of
from tuner.ops.engine_moe import shape as shapes
from tuner.ops.engine_moe.shape import ExpertsShape, SglangShape, VllmShape, operands_of
from tuner.ops.family import Launcher, Loaded, Space, Unsupported, grid
from tuner.ops.operation import NO_LOG, Operation, ShapeSources, imported_on_call, own_table
from tuner.quant.sizes import fp8_of
from tuner.support.errors import InputError
from tuner.support.files import write_text

if TYPE_CHECKING:  # it imports torch
    from tuner.ops.engine_moe.engines import Engine

_engine = imported_on_call("tuner.ops.engine_moe.engines", "engine")
_AMD_OPTIONS = {"waves_per_eu": range(9), "matrix_instr_nonkdim": (0, 16, 32), "kpack": (1, 2)}
_SHARED = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "GROUP_SIZE_M": range(1, 129),
    "num_warps": limits.WARPS,
    "num_stages": limits.STAGES,
    **_AMD_OPTIONS,
}
_TILES = (16, 32, 64, 128, 256, 512)
_FULL_RATE_ROWS = 64  # of a tile, below which NVIDIA's fastest instructions are not used
# The engines' own choices are within a few percent of the best, and a call is long enough to time so finely.
_LEAST_GAIN = 1.01
_FILE_NAME = re.compile(
    r"E=(?P<experts>\d+),N=(?P<n>\d+),device_name=(?P<device>[^,]+?)(,dtype=(?P<dtype>fp8_w8a8|int8_w8a16|int4_w4a16))?"
    r"(,block_shape=\[\d+, ?(?P<group>\d+)\])?(?P<channel>,per_channel_quant=True)?\.json"
)


class TritonMoe(EngineFamily[ExpertsShape]):
    compiles = True
    compile_s = 2.5
    watched_kernels = ("fused_moe_kernel", "fused_moe_kernel_gptq_awq")
    optional = tuple(_AMD_OPTIONS)
    shape_type: type[ExpertsShape]
    suffixes: tuple[str, ...]  # of the tile parameters of each of a layer's files
    fixed: Config = {}  # what every configuration holds besides

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._fp8 = fp8_of(machine.device.gfx)
        self._listed: dict[object, list[Candidate]] = {}
        self._before: dict[ExpertsShape, dict[str, str]] = {}

    @property
    def _engine(self) -> "Engine":
        engine: Engine = _engine(self.files.engine)
        return engine

    def candidates(self, shape: ExpertsShape, space: Space) -> list[Candidate]:
        busiest = min(4 * shape.work().products[0].m, shape.tokens)
        rows = limits.useful_tiles(space["BLOCK_SIZE_M"], max(round(busiest), _FULL_RATE_ROWS))
        shared = {name: values for name, values in space.items() if name in _SHARED} | {"BLOCK_SIZE_M": rows}
        if (known_as := (shape.with_batch(1), str(rows), str(space))) not in self._listed:
            self._listed[known_as] = [
                Candidate.of(self.name, {**options, **{name: size for tile in tiles for name, size in tile.items()}})
                for options in grid(shared)
                for tiles in product(*(self._tiles(shape, space, options, suffix) for suffix in self.suffixes))
            ]
        return self._listed[known_as]

    def _tiles(self, shape: ExpertsShape, space: Space, options: Config, suffix: str) -> Iterator[dict[str, int]]:
        """Yields the tiles that fit the device, and the projections that they serve."""
        device, rows, stages = self.machine.device, options["BLOCK_SIZE_M"], options["num_stages"]
        served = [each for stage, each in zip("12", shape.work().products, strict=True) if suffix in ("", stage)]
        depths = limits.useful_tiles(space[f"BLOCK_SIZE_K{suffix}"], max(each.k for each in served))
        if shape.quant == shapes.FP8_BLOCK:  # the kernel takes one scale for each step along K
            depths = [depth for depth in depths if depth <= shape.group] or [shape.group]
        widths = limits.useful_tiles(space[f"BLOCK_SIZE_N{suffix}"], max(each.n for each in served))
        for n, k in product(widths, depths):
            tile_bytes = k * (rows * (1 if shape.is_fp8 else 2) + n * shape.bits // 8)
            if limits.fits_plainly(device, rows * n, tile_bytes, options["num_warps"], stages):
                yield {f"BLOCK_SIZE_N{suffix}": n, f"BLOCK_SIZE_K{suffix}": k}

    @classmethod
    def configs(cls, candidate: Candidate) -> tuple[Config, ...]:
        values = candidate.values()
        shared = {name: value for name, value in values.items() if name in _SHARED}
        tiles = ({f"BLOCK_SIZE_{axis}": values[f"BLOCK_SIZE_{axis}{each}"] for axis in "NK"} for each in cls.suffixes)
        return tuple(dict(sorted({**shared, **tile, **cls.fixed}.items())) for tile in tiles)

    def bind(self, shape: ExpertsShape, candidate: Candidate) -> Launcher:
        if cause := self._engine.refusal(shape):
            raise Unsupported(cause)
        return self._launcher(shape, self.configs(candidate) if candidate.params else None)

    def _launcher(self, shape: ExpertsShape, configs: tuple[Config, ...] | None) -> Launcher:
        return Launcher(partial(self._engine.run, shape, configs, self._fp8), ((None, None),))

    def needs_compiling(self, candidate: Candidate) -> bool:
        return bool(candidate.params)

    def compile_ahead(self, shape: ExpertsShape, candidate: Candidate, blank_args: Sequence[Any]) -> None:
        _engine(self.files.engine)  # which takes seconds to import, best spent while the GPU's worker does the same

    def _chosen_before(self, shape: ExpertsShape) -> dict[str, str]:
        """Returns what the loader chooses now, by the name of the file: see `steps_of`."""
        if (layer := shape.with_batch(1)) not in self._before:
            chosen = cache(lambda batch: self._engine.chosen(layer.with_batch(batch)))

            def of_file(index: int, batch: int) -> Config:
                return chosen(batch)[index]

            names = enumerate(self._engine.names(layer))
            self._before[layer] = {name: steps_of(partial(of_file, index)) for index, name in names}
        return self._before[layer]

    def loaded(self, shape: ExpertsShape, candidate: Candidate) -> Loaded:
        engine, before = self._engine, self._chosen_before(shape)
        starts = [shape.batch, *(start for steps in before.values() for start in read_steps(steps))]
        edges = {start + step for start in starts for step in (-1, 0, 1)}
        others = [shape.with_batch(batch) for batch in sorted(edges - {0, shape.batch})]
        had = list(map(engine.chosen, others))
        with TemporaryDirectory() as folder:
            for name, text in self.layer_files(before, {shape.batch: candidate}).items():
                write_text(Path(folder, name), text)
            with engine.reading(folder):
                configs, has = engine.chosen(shape), list(map(engine.chosen, others))
        instead = "" if has == had else "a file that changes other batch sizes too"
        if configs != self.configs(candidate):
            instead = f"{self.files.label}'s own choice"
        return Loaded(self._launcher(shape, configs), instead, before)

    @classmethod
    def layer_files(cls, before: Mapping[str, str], tuned: Mapping[int, Candidate]) -> dict[str, str]:
        return {
            name: file_with(steps, {batch: cls.configs(candidate)[index] for batch, candidate in tuned.items()})
            for index, (name, steps) in enumerate(before.items())
        }

    @classmethod
    def asked_as(cls, shape: ExpertsShape) -> tuple[object, ...]:
        _, (experts, hidden, width), top, dtype, _ = shape.loader_arguments()
        return experts, width, dtype, hidden, top

    @classmethod
    def file_key(cls, shape: ExpertsShape) -> object:
        return shape.experts, shape.intermediate, shape.bits, shape.is_fp8, shape.group * shape.is_fp8

    def history(self) -> Iterator[tuple[Key, Candidate]]:
        for path in self.files.shipped().values():
            if (name := _FILE_NAME.fullmatch(path.name)) and "_down" not in path.name:
                down = path.with_name(f"{path.stem}_down.json")
                with suppress(ValueError, KeyError, TypeError, AttributeError):  # it only steers the search
                    yield from self._winners(name, [path, down if down.is_file() else path])

    def _winners(self, name: re.Match[str], paths: Sequence[Path]) -> Iterator[tuple[Key, Candidate]]:
        """A file's name has neither the hidden size nor how many experts a token chooses, so usual ones stand in."""
        fp8 = shapes.FP8_BLOCK if name["group"] else shapes.FP8_CHANNEL if name["channel"] else shapes.FP8_TENSOR
        quant = next((quant for quant, dtype in shapes.PLAIN_DTYPES.items() if dtype == name["dtype"]), fp8)
        experts, device = int(name["experts"]), _device_called(name["device"])
        layer = 4096, int(name["n"]), experts, min(experts, 2) if experts <= 16 else 8, quant, int(name["group"] or 0)
        up, down = (json.loads(path.read_bytes()) for path in paths)
        for batch in filter(str.isdecimal, up):
            values = {key: value for key, value in up[batch].items() if key in _SHARED}
            for suffix, config in zip(self.suffixes, (up[batch], down.get(batch, up[batch])), strict=False):
                values |= {f"BLOCK_SIZE_{axis}{suffix}": config[f"BLOCK_SIZE_{axis}"] for axis in "NK"}
            shape = self.shape_type(max(int(batch), 1), *layer)
            yield Key(device.gfx, device.cu_num, shape), Candidate.of(self.name, values)


def _device_called(name: str) -> Device:
    """Knows the GPUs that we tune on. To the prior, all the others are equally foreign."""
    if re.search("H[128]00", name):
        return Device("sm90", 132)
    with suppress(InputError):
        return parse_device(re.sub(r"(MI\d+)_OAM", r"\1X", name))
    return Device("", 128)


class VllmMoe(TritonMoe):
    name, files, shape_type = "vllm_triton_moe", VLLM, VllmShape
    table = own_table(shape_type, files.label)
    suffixes, fixed = ("",), {"SPLIT_K": 1}
    allowed: Space = {**_SHARED, "BLOCK_SIZE_N": _TILES, "BLOCK_SIZE_K": _TILES}
    parameters = tuple(allowed)

    def refusal(self, shape: ExpertsShape) -> str | None:
        if shape.quant == shapes.INT4 and self.machine.device.gfx.startswith("sm"):
            return "on NVIDIA, vLLM's files for int4 experts also configure a CUDA kernel, so we leave them alone"
        return None


class SglangMoe(TritonMoe):
    name, files, shape_type = "sglang_triton_moe", SGLANG, SglangShape
    table = own_table(shape_type, files.label)
    suffixes = ("1", "2")
    allowed: Space = {**_SHARED, **{f"BLOCK_SIZE_{axis}{stage}": _TILES for stage in "12" for axis in "NK"}}
    parameters = tuple(allowed)


def _operation(family: type[TritonMoe]) -> Operation:
    formats = [{"quant": quant} for quant in (shapes.BF16, shapes.FP8_TENSOR, shapes.FP8_CHANNEL, shapes.INT8)]
    formats += [{"quant": quant, "group": "64"} for quant in (shapes.FP8_BLOCK, shapes.INT8, shapes.INT4)]
    sizes = dict(zip(ExpertsShape.SIZES, ("4", "128", "64", "4", "2"), strict=True))
    return Operation(
        family.table,
        f"{family.files.label}'s Triton MoE",
        (family,),
        tuple(family.shape_type.from_cells(sizes | cells) for cells in formats),
        operands_of,
        imported_on_call("tuner.ops.engine_moe.case", "ExpertsCase"),
        NO_LOG,
        sources=ShapeSources(from_launches=family.shape_type.from_launches),
        least_gain=_LEAST_GAIN,
        default_is_a_row=True,
        folder_variable=family.files.variable,
    )


VLLM_MOE, SGLANG_MOE = _operation(VllmMoe), _operation(SglangMoe)
