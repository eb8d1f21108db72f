"""The bf16 and 8-bit GEMMs: their number formats, their keys, and the faults that their references reject."""

from pathlib import Path

import pandas
import pytest
import torch

from support import cli, cli_json, python, rows, run, write
from tuner.core.machine import Device, Machine, cpu_device
from tuner.core.settings import Settings
from tuner.core.table import Key, Row, Table
from tuner.measure.bench import Bench, Wrong
from tuner.ops.family import Launcher, default_for
from tuner.ops.gemm.a8w8.tables import A8w8Shape, BlockscaleBpreshuffleShape, BlockscaleShape, BpreshuffleShape
from tuner.ops.gemm.bf16.table import BF16_TABLE, Bf16Shape
from tuner.ops.gemm.matrices import shuffled
from tuner.ops.gemm.shape import FP8, FP16, FP32, INT8
from tuner.ops.registry import families_on, op_of
from tuner.quant import fp8
from tuner.quant.draw import Draw
from tuner.tables.writing import write_table
from tuner.tuning.costs import too_large
from tuner.workload.sources import typed_shape

# As many blocks of N as of K, and as many rows as either, so that a transposed tensor of scales still fits.
BLOCKS, SHUFFLED_BLOCKS = BlockscaleShape(4, 512, 512), BlockscaleBpreshuffleShape(4, 512, 512)
ROWS, SHUFFLED_ROWS = A8w8Shape(32, 32, 7168, INT8), BpreshuffleShape(32, 32, 512)
BIASED = Bf16Shape(5, 72, 7176, bias=True)
SCALED = Bf16Shape(5, 32, 256, bias=True, dtype=FP8, scaled=True)


def sound(shape, device=None):
    families = families_on(Machine(device or cpu_device()), op_of(shape).families)
    default = default_for([family for family in families.values() if family.name.startswith("torch")], shape)
    return families[default.family].bind(shape, default)


def changed(tensor, index, value=0):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def with_operand(shape, name, spoil):
    """A kernel that reads one operand wrongly."""
    launcher, names = sound(shape), [operand.name for operand in op_of(shape).operands(shape)]

    def faulty(*args):
        return launcher(*(spoil(arg) if each == name else arg for each, arg in zip(names, args, strict=True)))

    return Launcher(faulty, launcher.arithmetics)


FAULTS = {
    "a block of K skipped": (BlockscaleShape(4, 128, 7168), "x_scale", lambda s: changed(s, (..., 55))),
    "one block of weights skipped": (BLOCKS, "w_scale", lambda s: changed(s, (3, 1))),
    "one scale taken from its neighbour": (BLOCKS, "w_scale", lambda s: changed(s, (2, 1), s[2, 0])),
    "the first block's scales used throughout": (BLOCKS, "x_scale", lambda s: s[:, :1].expand_as(s)),
    "weight scales transposed": (BLOCKS, "w_scale", lambda s: s.T),
    "activation scales transposed": (BLOCKS, "x_scale", lambda s: s.T),
    "column-major scales read by rows": (SHUFFLED_BLOCKS, "x_scale", fp8.to_column_major),
    "shuffled weights read as plain": (SHUFFLED_ROWS, "w", shuffled),
    "channel scales reversed": (ROWS, "w_scale", lambda s: s.flip(0)),
    "the last token's scale taken from the one before": (SHUFFLED_ROWS, "x_scale", lambda s: changed(s, -1, s[-2])),
    "signs dropped": (BLOCKS, "x", lambda x: x & 0x7F),
    "the tensor's scale dropped": (SCALED, "w_scale", torch.ones_like),
    "the bias dropped": (BIASED, "bias", torch.zeros_like),
    "the bias added twice": (SCALED, "bias", lambda bias: 2 * bias),
    "the bias dropped from the tail of N": (BIASED, "bias", lambda bias: changed(bias, slice(64, None))),
    "the tail of K skipped": (BIASED, "x", lambda x: changed(x, (..., slice(7168, None)))),
    "the tail of K skipped in int8": (ROWS, "w", lambda w: changed(w, (..., slice(-16, None)))),
    "the last, short block of N scaled as the one before": (
        BlockscaleShape(4, 144, 256),
        "w_scale",
        lambda s: changed(s, -1, s[-2]),
    ),
    "the last row taken from the one before": (BIASED, "x", lambda x: changed(x, -1, x[-2])),
}


@pytest.fixture(scope="module")
def bench():
    return Bench(Machine(cpu_device()), Settings())


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_rejected_and_the_sound_one_passes(bench, fault):
    shape, name, spoil = FAULTS[fault]
    assert bench.check(shape, sound(shape)).rel_err < 0.003
    with pytest.raises(Wrong):
        bench.check(shape, with_operand(shape, name, spoil))


def test_the_device_says_which_fp8_the_block_scaled_bytes_are(bench):
    fn, fnuz = (sound(BLOCKS, Device(gfx, 256)) for gfx in ("gfx950", "gfx942"))
    args = bench.case(BLOCKS).args
    assert torch.equal(fn(*args), 4 * fnuz(*args)) and not bench.check(BLOCKS, fnuz).fault
    with pytest.raises(Wrong, match="relative error 3"):
        bench.check(BLOCKS, Launcher(fn.run, fnuz.arithmetics))


def test_the_reference_is_the_product_of_the_very_bytes():
    shape = BlockscaleShape(3, 130, 200)
    case = op_of(shape).case(shape, Draw(0, True, "cpu"), Settings())
    x, w, x_scale, w_scale = case.args
    x, w = (matrix.view(torch.float8_e4m3fn).double() for matrix in (x, w))
    assert x.min() < 0 < x.max() and x_scale.max() > 4 * x_scale.min()
    for row, column in ((0, 0), (2, 129)):
        terms = (
            x[row, k] * x_scale[row, k // 128] * w[column, k] * w_scale[column // 128, k // 128] for k in range(200)
        )
        assert float(case.reference((FP8,)).value[row, column]) == pytest.approx(float(sum(terms)), rel=1e-4)


@pytest.mark.parametrize("dtype", fp8.MAXIMUM, ids=str)
@pytest.mark.parametrize(
    ("block", "scales"),
    [(fp8.PER_TENSOR, (1, 1)), (fp8.PER_ROW, (130, 1)), (fp8.PER_1X128, (130, 3)), (fp8.PER_128X128, (2, 3))],
)
def test_each_block_uses_the_whole_range_of_its_type(dtype, block, scales):
    x = torch.randn((2, 130, 300), generator=torch.Generator().manual_seed(0))
    x[1] = 0
    values, found = fp8.quantise(x, dtype, block)
    assert (values.dtype, found.shape) == (dtype, (2, *scales))
    assert values[0, -(block[0] or 130) :, -(block[1] or 300) :].float().abs().max() == fp8.MAXIMUM[dtype]
    back = fp8.dequantise(values, found, block)
    assert (back - x).norm() < 0.03 * x.norm() and not back[1].any()


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("bf16:16x64x256", Bf16Shape(16, 64, 256)),
        ("bf16:16x64x256:dtype=float16", Bf16Shape(16, 64, 256, dtype=FP16, outdtype=FP16)),
        ("bf16:16x64x256:dtype=float16:outdtype=bfloat16", Bf16Shape(16, 64, 256, dtype=FP16)),
        ("bf16:16x64x256:bias=True:outdtype=float32", Bf16Shape(16, 64, 256, bias=True, outdtype=FP32)),
        ("bf16:16x64x256:dtype=float8_e4m3fn", Bf16Shape(16, 64, 256, dtype=FP8, scaled=True)),
        ("a8w8:16x64x256:q_dtype_w=int8", A8w8Shape(16, 64, 256, INT8)),
    ],
)
def test_a_typed_shape_takes_the_commonest_value_for_what_it_leaves_out(text, shape):
    assert typed_shape(text) == shape and str(shape) == text


def test_keys_are_written_as_aiters_pandas_compares_them():
    key = Key("gfx942", 304, typed_shape("bf16:16x64x256:BIAS=1:outdtype=FP32"))
    write_table(Path("t.csv"), Table(BF16_TABLE, (Row(key, {**key.cells(), "libtype": "torch"}),)))
    index = pandas.read_csv("t.csv").set_index(["gfx", "cu_num", *Bf16Shape.COLUMNS]).index
    assert list(index) == [("gfx942", 304, 16, 64, 256, True, "torch.bfloat16", "torch.float32", False, False)]


def test_a_shape_that_an_operation_cannot_take_is_named_and_the_rest_go_on():
    lines = ("4,64,256,no,torch.bfloat16", "4,64,256,False,bfloat", "4,64,256,TRUE,bf16")
    odd = write("bf16_untuned_gemm.csv", "M,N,K,bias,dtype", *lines)
    result = cli("shapes", odd, "a8w8_bpreshuffle:4x72x256", "a8w8_blockscale:4x72x200", code=1)
    assert result.stdout.split() == ["bf16:4x64x256:bias=True", "a8w8_blockscale:4x72x200"]
    for words in ("2: bias must be True or False, not 'no'", "3: dtype must be a type", "N to be a multiple of 16"):
        assert words in result.stderr


def test_only_what_the_interpreter_runs_is_too_large_for_the_cpu():
    refused = [text for text in ("16x2112x7168", "bf16:16x2112x7168") if too_large(typed_shape(text), cpu_device())]
    assert refused == ["16x2112x7168"]


def test_every_operation_is_tuned_verified_reported_and_served_live_without_aiter():
    shapes = ["bf16:16x64x256:bias=True:outdtype=float32", "a8w8_blockscale:16x192x256"]
    shapes += ["a8w8_blockscale_bpreshuffle:16x128x256", "a8w8_bpreshuffle:16x64x256", "a8w8:16x64x256:q_dtype_w=int8"]
    run("tune", *shapes)
    (row,) = rows("out/bf16_tuned_gemm.csv")
    assert (row["libtype"], row["kernelName"], row["bias"]) == ("torch", "native", "True") and float(row["us"]) > 0
    assert rows("out/a8w8_tuned_gemm.csv")[0]["kernelName"] == "torch_a8w8/method=dequantise"
    checked = cli_json("check", "out")
    assert (checked["rows"], checked["findings"]) == (5, [])
    assert "5 exact" in cli("coverage", "out", *shapes).stdout
    cli("tune", "--replay", "out/trials.csv", "--out", "replayed")
    assert "5 exact" in cli("coverage", "replayed", *shapes).stdout
    cli("report", "out")
    assert all(shape in Path("out/report.html").read_text() for shape in shapes)
    served = python(
        f"""
        import torch
        from tuner import runtime
        from tuner.runtime.choices import router
        from tuner.workload.sources import typed_shape
        runtime.activate("out")
        found = [router(torch.device("cpu")).tuned(typed_shape(text).with_batch(9)) for text in {shapes}]
        print(json.dumps([candidate.family for candidate, is_covered in found if is_covered]))
        """
    )
    assert served == [f"torch_{shape.partition(':')[0]}" for shape in shapes]


def test_our_layouts_equal_aiters(real):
    equal = python(
        """
        import torch
        from aiter import dtypes
        from aiter.ops.quant import pertoken_quant
        from aiter.ops.shuffle import shuffle_weight
        from tuner.ops.gemm.matrices import shuffled
        from tuner.quant import fp8
        x = torch.randn((48, 96), generator=torch.Generator().manual_seed(0)).bfloat16()
        ours, theirs = fp8.quantise(x, dtypes.fp8, fp8.PER_ROW), pertoken_quant(x, quant_dtype=dtypes.fp8)
        pairs = [*zip(ours, theirs), *((shuffled(w), shuffle_weight(w, (16, 16))) for w in (x, ours[0]))]
        print(json.dumps([str(dtypes.fp8), *(torch.equal(a.float(), b.float()) for a, b in pairs)]))
        """,
        {**real[1], "STANDIN_DEVICE": "gfx942:80"},
    )
    assert equal == [BLOCKS.dtype_on("gfx942"), *[True] * 4]
