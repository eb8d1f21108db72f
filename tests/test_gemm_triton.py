"""aiter's Triton GEMMs for bf16 and the 8-bit types, and their JSON files."""

import json
from pathlib import Path

import pytest

from support import mentions, python, write
from tuner.aiter.tree import TRITON_CONFIGS, AiterTree
from tuner.core.candidate import Candidate
from tuner.core.machine import Device, Machine
from tuner.core.table import Key, Table
from tuner.deploy.overlay import make_overlay
from tuner.deploy.server import Server
from tuner.deploy.triton_files import layer_files
from tuner.ops.gemm.a8w8.families import TritonA8w8, TritonBlockscale, TritonBlockscalePreshuffle
from tuner.ops.gemm.a8w8.tables import A8w8Shape, BlockscaleBpreshuffleShape, BlockscaleShape
from tuner.ops.gemm.bf16.families import TritonA16w16
from tuner.ops.gemm.bf16.table import Bf16Shape
from tuner.ops.gemm.shape import FP8, FP8_FNUZ
from tuner.ops.registry import op_of
from tuner.search.spaces import load_spaces
from tuner.tables.directory import Tuned
from tuner.tables.manifest import Entry, Manifest

H100, MI355X, MI300X = Device("sm90", 132), Device("gfx950", 256, warp_size=64), Device("gfx942", 304, warp_size=64)
TILE = {"BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 2}
FAMILIES = """
    from tuner.ops.gemm.unpacked_triton import UnpackedTriton
    from tuner.ops.registry import families_on, family_types
    from tuner.aiter.tree import AiterTree
    from tuner.core.candidate import Candidate
    types, tree = [kind for kind in family_types() if issubclass(kind, UnpackedTriton)], AiterTree.installed()
"""


@pytest.fixture
def tree():
    """The little of an aiter that the coordinator reads, with a kernel as old as the first gemm_a8w8."""
    write("aiter/__init__.py", 'ONLY = os.getenv("AITER_TRITON_ONLY")')
    for family in (TritonA16w16, TritonA8w8, TritonBlockscale):
        op = family.triton_op
        write(f"aiter/ops/triton/gemm/basic/{op.module}.py", f"def {op.function}(): ...")
        keys = "" if family is TritonA8w8 else "NUM_KSPLIT: int, cache_modifier: str"
        write(f"aiter/ops/triton/_triton_kernels/gemm/basic/{op.module}.py", f"def kernel({keys}): ...")
        for gfx, block_m in (("gfx950", 32), ("gfx942", 128)):
            configs = {"M_LEQ_8": {**TILE, "BLOCK_SIZE_M": 8}, "any": {**TILE, "BLOCK_SIZE_M": block_m, "GROUP_K": 128}}
            write(f"{TRITON_CONFIGS}/gemm/{gfx}-{op.config_name}.json", json.dumps(configs))
    return AiterTree(Path.cwd())


def candidates(family, shape):
    return [c.values() for c in family.candidates(shape, load_spaces({family.name: family})[family.name])]


@pytest.mark.parametrize(("device", "block_m"), [(MI355X, 32), (MI300X, 128), (H100, 32)])
def test_the_stock_configuration_is_the_devices_own_and_on_nvidia_that_of_gfx950(tree, device, block_m):
    family = TritonBlockscale(Machine(device, aiter=tree))
    assert not family.unavailable() and family.is_opt_in == (device is H100)
    stock = family.configured(BlockscaleShape(64, 256, 512)).values()
    assert stock.keys() == set(family.parameters)
    assert (stock["BLOCK_SIZE_M"], stock["NUM_KSPLIT"], stock["cache_modifier"]) == (block_m, 1, "none")


@pytest.mark.parametrize("device", [MI355X, MI300X, H100], ids=lambda device: device.gfx)
def test_every_split_is_whole_blocks_of_k(tree, device):
    family = TritonBlockscale(Machine(device, aiter=tree))
    for k, splits in ((7168, {1, 2, 4, 7, 14}), (2304, {1, 2, 3}), (200, {1})):
        found = {values["NUM_KSPLIT"] for values in candidates(family, BlockscaleShape(16, 512, k))}
        assert found - {8} == splits
    assert not candidates(family, BlockscaleShape(16, 512, 64))
    assert not candidates(TritonBlockscalePreshuffle(family.machine), BlockscaleBpreshuffleShape(16, 512, 160))


def test_tiles_fit_the_devices_shared_memory(tree):
    def largest(device):
        found = candidates(TritonA16w16(Machine(device, aiter=tree)), Bf16Shape(64, 64, 1024))
        return max(2 * (values["BLOCK_SIZE_M"] + values["BLOCK_SIZE_N"]) * values["BLOCK_SIZE_K"] for values in found)

    assert largest(MI300X) == 64 * 1024 < largest(MI355X)


def test_types_that_a_kernel_or_a_device_lacks_are_left_out(tree):
    assert not TritonA8w8(Machine(H100, aiter=tree)).does(A8w8Shape(16, 64, 256, FP8_FNUZ))
    assert not TritonA16w16(Machine(MI355X, aiter=tree)).does(Bf16Shape(16, 64, 256, shuffled=True))
    family = TritonA8w8(Machine(MI300X, aiter=tree))
    assert "on gfx942, aiter's FP8 is torch.float8_e4m3fnuz" in family.refusal(A8w8Shape(16, 64, 256, FP8))
    assert not family.refusal(A8w8Shape(16, 64, 256, FP8_FNUZ))


def test_a_file_holds_only_keys_that_this_aiter_takes_and_keeps_the_untuned_sizes(tree):
    family, shape = TritonA8w8(Machine(MI300X, aiter=tree)), A8w8Shape(32, 512, 1024, FP8_FNUZ)
    found = candidates(family, shape)
    assert {(values["NUM_KSPLIT"], values["cache_modifier"]) for values in found} == {(1, "none")}
    tuned = Candidate.of(family.name, {**found[0], "num_stages": 7, "kpack": 2})
    ((name, text),) = family.config_files({shape: tuned}, tree, "gfx942").items()
    configs = json.loads(text)
    assert name == "gemm/gfx942-GEMM-A8W8-N=512-K=1024.json" and Path(name).match(family.config_pattern)
    assert [bound for bound, config in configs.items() if config["num_stages"] == 7] == ["M_LEQ_32"]
    assert configs["M_LEQ_32"].keys() == {*TILE, "BLOCK_SIZE_M", "waves_per_eu", "matrix_instr_nonkdim", "kpack"}
    assert (configs["M_LEQ_8"]["BLOCK_SIZE_M"], configs["any"]["BLOCK_SIZE_M"]) == (8, 128)


def test_each_amd_gpu_gets_the_files_that_it_measured(tree):
    shape, entries = BlockscaleShape(32, 512, 1024), {}
    for device, stages in ((MI300X, 5), (Device("gfx942", 80), 4), (MI355X, 6), (H100, 7)):
        family = TritonBlockscale(Machine(device, aiter=tree))
        tuned = Candidate.of(family.name, family.configured(shape).values() | {"num_stages": stages})
        entries[Key(device.gfx, device.cu_num, shape)] = Entry(
            {}, 1, "", 1.0, 0.0, "", triton={family.name: str(tuned)}
        )
    results = Tuned({op_of(shape): Table(op_of(shape).table)}, {}, Manifest(entries=entries))
    files, *_ = layer_files(results, Server(tree), make_overlay(results, Server(tree)))
    assert {name: json.loads(text)["M_LEQ_32"]["num_stages"] for name, text in files.items()} == {
        "gemm/gfx942-GEMM-A8W8_BLOCKSCALE-N=512-K=1024.json": 5,
        "gemm/gfx950-GEMM-A8W8_BLOCKSCALE-N=512-K=1024.json": 6,
    }


@pytest.mark.parametrize("device", ["gfx950:256", "gfx942:304"])
def test_aiters_kernels_are_right_on_our_operands_and_read_our_files(real, device):
    faults, reached = python(
        FAMILIES
        + """
    from importlib import import_module
    from tuner.deploy.triton_files import install, uninstall
    from tuner.measure.device_worker import DeviceWorker
    from tuner.quant.sizes import fp8_of
    from tuner.core.settings import Settings
    from tuner.workload.sources import typed_shape
    from triton.runtime.interpreter import InterpreterBuilder
    InterpreterBuilder.create_assume = lambda *_: None  # aiter assumes a stride that it passes as 0 to be positive
    worker, faults, reached = DeviceWorker(types, Settings(), 0), {}, []
    gfx = worker.machine.device.gfx
    # The interpreter cannot multiply bfloat16.
    for text in (
        "bf16:5x48x256:bias=True:dtype=float16", f"a8w8:5x48x256:q_dtype_w={fp8_of(gfx)}",
        "a8w8:5x48x256:q_dtype_w=int8",
        "a8w8_blockscale:5x192x256", "a8w8_blockscale_bpreshuffle:5x192x256",
    ):
        shape = typed_shape(text)
        (family,) = (family for family in worker.families.values() if family.does(shape))
        stock = family.configured(shape)
        split = Candidate.of(family.name, stock.values() | {"BLOCK_SIZE_K": 128, "BLOCK_SIZE_N": 64, "NUM_KSPLIT": 2})
        for candidate in (stock, split):
            failure = worker.contained(lambda: worker.bench.check(shape, worker.bind(shape, candidate)))
            faults[f"{text} {candidate}"] = getattr(failure, "detail", "")
    for family in worker.families.values():
        op, shape = family.triton_op, family.table.shape_type(16, 1040, 2048)
        ours = Candidate.of(family.name, family.configured(shape).values() | {"num_stages": 7})
        install(family.config_files({shape: ours}, tree, gfx), tree)
        ask = import_module(f"aiter.ops.triton._triton_kernels.gemm.basic.{op.module}")._get_config
        shuffle = [True] if "preshuffle" in op.function else []
        reached.append([m for m in (1, 8, 9, 16, 17, 99999) if ask(m, 1040, 2048, *shuffle)[0]["num_stages"] == 7])
    uninstall(tree)
    print(json.dumps([faults, reached]))
    """,
        {**real[1], "STANDIN_DEVICE": device},
    )
    assert len(faults) == 10 and {name: fault for name, fault in faults.items() if fault} == {}
    assert reached == [[9, 16]] * 4


def test_the_stock_configurations_compile_for_nvidia(real):
    if not mentions(AiterTree(real[0]), "aiter/__init__.py", "AITER_TRITON_ONLY"):
        pytest.skip("this aiter does not import without ROCm")
    targets = python(
        FAMILIES
        + """
    from tuner.core.machine import Device, Machine
    from tuner.runners.compiler import blank_args, compile_only
    machine = Machine(Device("sm90", 132), aiter=tree)
    compiled = compile_only(machine.device)
    for family in families_on(machine, types).values():
        shape = family.table.shape_type(16, 256, 512)
        family.bind(shape, family.configured(shape))(*blank_args(shape))
    print(json.dumps([kernel.metadata.target.arch for kernel in compiled]))
    """,
        {**real[1], "STANDIN": "", "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(Path.cwd())},
    )
    assert targets == [90] * 4
