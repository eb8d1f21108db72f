"""A real engine that is started through `run`."""

import os
import shlex
from pathlib import Path

from serving import DENSE, LATENT, NEWEST, PYTHON, SGLANG, model, needs_aiter
from support import command, contents, write
from tuner.aiter.tree import AiterTree
from tuner.workload.asking import Question, ask
from tuner.workload.launch import Launch

KERNEL = "_ZN5aiter42fp8gemm_bf16_blockscale_BpreShuffle_{}E".format


@needs_aiter
def test_sglang_reads_our_row_its_own_and_aiters_from_a_read_only_directory():
    header = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio"
    row = f"gfx950,256,256,8192,6144,asm,1,1,5,{KERNEL('48x128')},1,1,0"
    table = write("tuned/a8w8_blockscale_bpreshuffle_tuned_gemm.csv", header, row)
    table.chmod(0o444), table.parent.chmod(0o555)
    before = contents("tuned")
    # The probe takes this for the engine's Python, and so runs the engine under `run`.
    through = shlex.join(command("run", Path("tuned").resolve(), "--aiter", NEWEST, "--", PYTHON))
    python = write("bin/python", "#!/bin/sh", f'exec {through} "$@"')
    python.chmod(0o700)
    sizes = {"hidden_size": 6144, "intermediate_size": 4096, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = {**DENSE, **sizes, "head_dim": 128, "quantization_config": LATENT["quantization_config"]}
    flags = ("--model-path", model(config), "--cuda-graph-bs-decode", 1, "--chunked-prefill-size", 256)
    words = (SGLANG[0], python, "-m", "sglang.launch_server", *flags, "--attention-backend", "triton")
    answer = ask(Question(Launch.of(list(map(str, words))), tree=AiterTree(NEWEST)))

    found = {shape.sizes: row for shape, row in answer.found.items()}
    assert KERNEL("48x128") in found[256, 8192, 6144]  # ours
    assert KERNEL("32x128") in found[256, 1536, 6144]  # SGLang's
    assert KERNEL("64x128") in found[256, 6144, 4096]  # aiter's
    assert answer.files["AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE"].startswith(os.environ["XDG_CACHE_HOME"])
    assert contents("tuned") == before
