"""aiter's batched Triton GEMMs."""

import json
import sys

import pytest
import torch

from support import python, run, write
from tuner.aiter.tree import AiterTree
from tuner.core.settings import Settings
from tuner.ops.gemm.batched.operation import BATCHED_GEMM, BatchedFp8, BatchedMxfp4
from tuner.quant import fp8, mxfp4
from tuner.quant.draw import Draw


@pytest.mark.parametrize("shape", BATCHED_GEMM.examples, ids=str)
def test_the_reference_passes_a_product_of_quantised_activations_and_not_one_with_another_heads_weights(shape):
    case = BATCHED_GEMM.case(shape, Draw(0, True, "cpu"), Settings())
    x, w, scale = case.args
    assert [(tensor.shape, str(tensor.dtype)) for tensor in case.args] == [
        (operand.size, f"torch.{operand.dtype}") for operand in BATCHED_GEMM.operands(shape)
    ]
    if shape.weights == "fp8":
        x, w = fp8.round_trip(x, torch.float8_e4m3fn, fp8.PER_1X128), w.view(torch.float8_e4m3fn).float() * scale
    else:
        x, w = mxfp4.round_trip(x, "triton"), mxfp4.dequantise(w, scale)
    right, wrong = ((x.transpose(0, 1) @ each.mT).transpose(0, 1).flatten(1).bfloat16() for each in (w, w.flip(0)))
    assert not case.judge(right, [(None,)]).fault and case.judge(wrong, [(None,)]).fault


def test_a_call_has_the_heads_of_its_weights_and_no_bias():
    call = {
        "args": {"M": 8, "N": 512, "K": 128},
        "entry": {"X": {"size": [8, 16, 128]}, "WQ": {"size": [16, 512, 128]}},
    }
    assert str(BatchedFp8.called_shape(call, "gfx950")) == "mla_bmm:8x512x128x16"
    with pytest.raises(ValueError, match="bias"):
        BatchedFp8.called_shape({**call, "entry": {**call["entry"], "bias": {"size": [512]}}}, "gfx950")


def test_they_are_tuned_and_aiter_reads_the_files_that_run_gives_it_for_those_heads_alone(real):
    has_mxfp4 = BatchedMxfp4.triton_op.is_in(AiterTree(real[0]))
    shapes = ["mla_bmm:16x512x128x2", "mla_bmm:16x512x128x2:weights=mxfp4"][: 1 + has_mxfp4]
    tile = ("BLOCK_SIZE_M = 16", "BLOCK_SIZE_N = 256", "num_warps = 4", "num_stages = 1", "waves_per_eu = 1")
    fixed = ("[gfx950]", *tile, "matrix_instr_nonkdim = 16", 'cache_modifier = "none"')
    spaces = [word for name in ("fp8", "mxfp4") for word in ("--space", write(f"aiter_triton_bmm_{name}.toml", *fixed))]
    env = {**real[1], "STANDIN_TILE_CLOCK": "1"}
    found = json.loads(run("tune", *shapes, *spaces, "--json", env=env).stdout)
    assert found["verified"] and all(proof["ok"] for proof in found["verified"])

    source = f"""
        import tuner.kernels, torch, triton
        from importlib import import_module
        from tuner.ops.gemm.batched.operation import BATCHED_GEMM
        launches = []
        triton.runtime.interpreter.InterpretedFunction.run = lambda *_, grid, **config: launches.append(config)
        for family, k in zip(BATCHED_GEMM.families[:{len(shapes)}], (128, 64)):
            op, dtype = family.triton_op, torch.uint8 if k == 64 else torch.float8_e4m3fn
            gemm = getattr(import_module(f"aiter.ops.triton.gemm.batched.{{op.module}}"), op.function)
            for heads, m in ((2, 16), (2, 8), (2, 17), (2, 9999), (4, 16)):
                x, w = torch.zeros(heads, m, 128).bfloat16(), torch.zeros(heads, 512, k, dtype=dtype)
                gemm(x, w, torch.zeros(heads, 512, 4, dtype=dtype) if k == 64 else torch.ones(1))
        print(json.dumps(launches, default=str))
    """
    before = python(source, env)
    script = write("server.py", "import json", *(line[8:] for line in source.splitlines()))
    after = json.loads(run("run", "out", "--", sys.executable, script, env=env).stdout.splitlines()[-1])
    assert len(before) == len(after) == 5 * len(shapes)
    for old, new in ((before[first : first + 5], after[first : first + 5]) for first in range(0, len(before), 5)):
        assert new[0]["BLOCK_SIZE_N"] == 256 != old[0]["BLOCK_SIZE_N"]
        assert new[1:] == old[1:]
    said = run("install-triton", "out", env=env)
    assert "0 files installed" in said.stdout and "any number of heads" in said.stderr
