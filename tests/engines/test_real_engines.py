"""vLLM, SGLang and ATOM from their own wheels and source, asked what they call."""

import json
import os
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

import standins
from serving import DENSE, LATENT, NEWEST, PYTHON, SGLANG, STANDIN, VLLM, calls, model, needs_aiter, observe
from standins import real_aiter
from support import cli, rows, run, write
from tuner.workload.observation import read_observation

SMALL = ("--max-num-seqs", 8, "--max-num-batched-tokens", 256)
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_FP8 = "q_dtype_a=float8_e4m3fn:q_dtype_w=float8_e4m3fn:q_type=per_1x128"
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_GROUP = {
    "weights": {**_FP8, "strategy": "channel"},
    "input_activations": {**_FP8, "strategy": "token", "dynamic": True},
}
BY_CHANNEL = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"all": {"targets": ["Linear"], **_GROUP}},
    "ignore": ["lm_head"],
}


def test_the_engines_python_does_not_have_us():
    assert subprocess.run([PYTHON, "-I", "-c", "import tuner"], capture_output=True).returncode


def test_vllm_gives_its_own_sizes_counts_and_paths_and_no_secret_is_stored():
    command = (*VLLM, model(DENSE), "-tp", 2, *SMALL, "--api-key", "s3cret")
    done = cli("shapes", "--aiter", STANDIN, "--out", "found", "--", *command)
    seen = read_observation(Path("found/workload.json"))
    assert (seen.engine, seen.ranks, seen.name, seen.gfx) == ("vllm", "TP2", "model", "gfx950")
    assert [step.tokens for step in seen.steps] == [1, 2, 4, 8, 16, 32, 64, 128, 256]
    assert calls(seen, 1)["self_attn.qkv_proj"] == (3, "other", "_rocm_C.wvSplitK") and "wvSplitK" in done.stderr
    assert calls(seen, 8)["self_attn.qkv_proj"] == (3, "table", "bf16:8x3072x4096")
    assert calls(seen, 256, False)["mlp.down_proj"] == (3, "table", "bf16:256x4096x4096")
    assert "s3cret" not in Path("found/workload.json").read_text()
    assert (
        cli("shapes", "found/workload.json", "--aiter", STANDIN).stdout
        == cli("shapes", "--aiter", STANDIN, "--", *command).stdout
    )


def test_sglang_by_its_module_gives_the_sizes_of_its_graphs():
    flags = ("--tp", 2, "--cuda-graph-bs-decode", 3, 80, "--chunked-prefill-size", 192, "--attention-backend", "triton")
    seen = observe(SGLANG[0], PYTHON, "-u", "-m", "sglang.launch_server", "--model-path", model(DENSE), *flags)
    assert [step.tokens for step in seen.steps] == [3, 80, 16, 32, 64, 128, 129, 192]
    assert calls(seen, 3)["mlp.gate_up_proj"] == (3, "table", "bf16:3x8192x4096")
    assert calls(seen, 3)["self_attn.o_proj"][1] == "other"
    assert calls(seen, 80)["self_attn.o_proj"] == (3, "table", "bf16:80x4096x2048")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ((*VLLM, "model", "--tensor-parallel-sise", 2), "unrecognized arguments: --tensor-parallel-sise"),
        ((*SGLANG, "model", "--tp", "many"), "invalid int value: 'many'"),
        ((PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", "model"), "Put VLLM_ROCM_USE_AITER=1 before"),
        ((*SGLANG[1:], "model"), "Put SGLANG_USE_AITER=1 before"),
        ((*VLLM, "model", "-tp", 3), "must be divisible by tensor parallel size (3)"),
    ],
    ids=["vllm flag", "sglang flag", "vllm off", "sglang off", "vllm ranks"],
)
def test_a_command_that_cannot_serve_gets_the_engines_own_words(command, words):
    model(DENSE)
    said = cli("shapes", "--aiter", STANDIN, "--", *command, code=2).stderr.partition("error: ")[2]
    assert words in said and len(said.splitlines()) < 8 and not psutil.Process().children()


def test_a_hub_name_fetches_no_weights_and_no_tokenizer():
    seen = observe(f"HF_HUB_CACHE={Path.cwd()}/hub", *VLLM, HUB_MODEL, *SMALL)
    assert calls(seen, 256, False)["mlp.gate_up_proj"] == (30, "table", "bf16:256x3072x576")
    fetched = {path.name for path in Path("hub").glob("*/snapshots/*/*")}
    assert "config.json" in fetched and all("config" in name for name in fetched)


def test_a_models_own_code_runs_only_where_the_command_trusts_it():
    directory = model(
        {**DENSE, "model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModel": "mine.Model"}}
    )
    lines = (
        "from transformers import LlamaConfig, LlamaModel",
        "class Config(LlamaConfig): model_type = 'mine'",
        "class Model(LlamaModel): config_class = Config",
    )
    write(directory / "mine.py", f"open({str(Path('ran').absolute())!r}, 'w').close()", *lines)
    command = (f"HF_HOME={Path.cwd()}/hub", *VLLM, directory, *SMALL)
    assert "remote" in cli("shapes", "--aiter", STANDIN, "--", *command, code=2).stderr and not Path("ran").exists()
    assert observe(*command, "--trust-remote-code").steps and Path("ran").exists()


def test_coverage_sees_one_row_move_a_layer_off_torchs_gemm():
    header = "gfx,cu_num,M,N,K,q_dtype_w,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio"
    write(
        "mine/a8w8_bpreshuffle_tuned_gemm.csv", header, "gfx950,256,16,6144,4096,torch.float8_e4m3fn,ck,1,0,5,k1,1,1,0"
    )
    command = (*VLLM, model({**DENSE, "quantization_config": BY_CHANNEL}), *SMALL)
    found = cli_json_after("coverage", "mine", "--aiter", STANDIN, command=command, code=1)["asked_again"]
    (problem,) = found["problems"]
    assert "qkv_proj moves from torch.scaled_mm to the table of a8w8_bpreshuffle:6144x4096" in problem
    assert found["rows_read"] == ["a8w8_bpreshuffle:16x6144x4096"]


def cli_json_after(*args, command, code=0):
    return json.loads(cli(*args, "--json", "--", *command, code=code).stdout)


def test_live_records_a_real_sglang_on_the_cpu_and_stops_it():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    script = write(
        "serve.sh",
        "#!/bin/sh",
        f"export PYTHONPATH=$PYTHONPATH:{standins.HERE / 'cpu_server'}:{standins.HERE.parent} SGLANG_HOST_IP=127.0.0.1",
        f"{PYTHON} -m sglang.launch_server --model-path {HUB_MODEL} --host 127.0.0.1 --port {port} --device cpu \\",
        "  --attention-backend torch_native --disable-overlap-schedule --grammar-backend none \\",
        "  --max-total-tokens 2048 > server.log 2>&1 &",
        "echo $! > pid",
    )
    script.chmod(0o700)
    cli("shapes", "--live", "--aiter", STANDIN, "--out", "found", "--", "./serve.sh")
    seen = read_observation(Path("found/workload.json"))
    layers = {(call.count, call.shape.layer) for step in seen.steps for call in step.calls}
    assert seen.engine == "sglang"
    assert layers == {(30, f"bf16:{sizes}") for sizes in ("960x576", "576x576", "3072x576", "576x1536")}
    left = (p for p in psutil.process_iter(["cwd", "status"]) if p.info["cwd"] == str(Path.cwd()))
    assert [process for process in left if process.pid != os.getpid()] == []


@needs_aiter
def test_vllm_follows_attention_experts_and_the_draft_model():
    draft = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}')
    seen = observe(*VLLM, model(LATENT), "-tp", 8, *SMALL, *draft, tree=NEWEST)
    decode, prefill = calls(seen, 24), calls(seen, 256, False)
    assert decode["self_attn.fused_qkv_a_proj"] == (3, "triton", "a8w8_blockscale:24x2112x7168")
    assert decode["mlp.down_proj"] == (1, "table", "a8w8_blockscale:24x7168x2304")
    assert decode["mlp.experts.routed_experts"] == (2, "table", f"24x7168x256x256x8:{BLOCK_FP8}")
    assert prefill["self_attn.kv_b_proj"][2] == "a8w8_blockscale:256x4096x512" and "self_attn.kv_b_proj" not in decode
    assert any(layer.startswith("draft.") and path == "table" for layer, (_, path, _) in decode.items())


@needs_aiter
def test_vllm_reads_the_files_of_the_batched_gemms_that_it_is_told_to_use():
    seen = observe("VLLM_ROCM_USE_AITER_FP8BMM=1", *VLLM, model(LATENT), "-tp", 8, *SMALL, tree=NEWEST)
    found = {(call.count, call.kernel, str(call.shape)) for call in seen.steps[3].calls if "bmm" in call.kernel}
    assert found == {(3, "aiter_triton_bmm_fp8", shape) for shape in ("mla_bmm:8x512x128x16", "mla_bmm:8x128x512x16")}


@needs_aiter
def test_vllm_under_data_and_expert_parallelism_gives_the_masked_call_of_all_ranks_tokens():
    seen = observe(*VLLM, model(LATENT), "-tp", 4, "-dp", 2, "--enable-expert-parallel", *SMALL, tree=NEWEST)
    assert not [call for step in seen.steps for call in step.calls if call.path == "unknown"]
    (shape,) = (call.shape for call in seen.steps[3].calls if call.shape and call.shape.OP == "fmoe")
    assert (seen.steps[3].tokens, shape.token) == (8, 16)
    assert (shape.expert, shape.inter_dim, shape.call.global_experts, shape.choices) == (32, 2048, 256, 8)


@needs_aiter
def test_sglang_with_dp_attention_and_a_draft_has_other_batches_in_each_part():
    draft = ("--speculative-algorithm", "EAGLE", "--speculative-num-steps", 2, "--speculative-eagle-topk", 1)
    seen = observe(
        *SGLANG, model(LATENT), "--tp", 8, "--attn-dp-size", 8, *draft, "--speculative-num-draft-tokens", 3, tree=NEWEST
    )
    decode = calls(seen, 18)
    assert decode["self_attn.q_b_proj"] == (3, "table", "a8w8_blockscale_bpreshuffle:18x24576x1536")
    assert decode["mlp.experts"] == (2, "table", f"144x7168x256x257x9:{BLOCK_FP8}")
    assert decode["draft.model.decoder.mlp.experts"][1] == "table"


@needs_aiter
@pytest.mark.skipif(not os.environ.get("ATOM_SRC"), reason="ATOM_SRC names no source tree of ATOM")
def test_atom_quantises_as_it_loads_and_each_layer_in_its_own_way():
    rules = {"global_quant_config": "ptpc_fp8", "layer_quant_config": {"*.experts": "per_block_fp8"}}
    online = json.dumps({**rules, "exclude_layer": ["lm_head", "*.gate"]})
    command = (PYTHON, "-m", "atom.entrypoints.openai_server", "--model", model(LATENT), "-tp", 8, *SMALL)
    seen = observe(f"PYTHONPATH={os.environ['ATOM_SRC']}", *command, "--online_quant_config", online, tree=NEWEST)
    decode = calls(seen, 4)
    assert decode["self_attn.o_proj"] == (3, "table", "a8w8_bpreshuffle:4x7168x2048")
    assert decode["mlp.experts"][2].endswith("q_type=per_1x128")


@needs_aiter
def test_a_launch_command_goes_through_tuning_the_proof_and_the_second_asking(tmp_path):
    tree, variables = real_aiter.prepare(NEWEST, tmp_path / "aiter")
    env = standins.environment("real_aiter", tree, **variables)
    small = {**DENSE, "hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4}
    command = (f"PYTHONPATH={tree}", *VLLM, model(small), "--max-num-seqs", 8, "--max-num-batched-tokens", 16)
    found = json.loads(run("tune", "--trials", 3, "--out", "tuned", "--json", "--", *command, env=env).stdout)
    written = rows("tuned/bf16_tuned_gemm.csv")
    assert written and all(proof["ok"] for proof in found["verified"]) and found["model"]["steps"]
    assert len(found["asked_again"]["rows_read"]) == len(written) and not found["asked_again"]["problems"]
    assert "no layer changes its path" in run("coverage", "tuned", "--", *command, env=env).stdout
    assert json.loads(run("compare", "tuned", "--pairs", 2, "--json", env=env).stdout)["steps"]
