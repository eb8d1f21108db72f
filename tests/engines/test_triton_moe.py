"""The engines' real MoE kernels in Triton's interpreter, and their real loaders."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import standins
from serving import DENSE, NEWEST, PYTHON, SGLANG, VLLM, calls, model, needs_aiter, observe
from standins import real_aiter
from support import fresh, python, rows, run, write
from tuner.deploy.engine_folders import Folder, write_folders
from tuner.deploy.server import Server
from tuner.ops.registry import OPERATIONS

PACKAGES = str(next(PYTHON.parents[1].glob("lib/*/site-packages")))
QWEN = {
    **DENSE,
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
TRITON_ONLY = ("--moe-runner-backend", "triton", "--attention-backend", "triton")
FIXED = ["BLOCK_SIZE_M = 16", "GROUP_SIZE_M = 1", "num_warps = 8", "num_stages = 1"]
# The made-up clock counts the products of tiles, so these large ones win.
SPACES = {
    "vllm": ["BLOCK_SIZE_N = 256", "BLOCK_SIZE_K = 128"],
    "sglang": ["BLOCK_SIZE_N1 = 128", "BLOCK_SIZE_K1 = 256", "BLOCK_SIZE_N2 = 256", "BLOCK_SIZE_K2 = 64"],
}
LOADED = """
import os
from contextlib import suppress
from importlib import import_module
from tuner.aiter.imported import module_name
from tuner.core.machine import Machine, cpu_device
from tuner.core.settings import Settings
from tuner.measure.bench import Bench
from tuner.ops.engine_moe.engines import engine
from tuner.ops.registry import OPERATIONS
from tuner.support.patching import replaced

name, shape = {name!r}, OPERATIONS["{name}_moe"].table.shape_type
folder, real = os.environ.get("VLLM_TUNED_CONFIG_FOLDER") or os.environ["SGLANG_MOE_CONFIG_DIR"], engine(name)

def chosen():
    found = {{f"ours {{m}}": real.chosen(shape(m, 256, 64, 4, 2)) for m in (*range(1, 600), 10**6)}}
    loader = real._loader
    with replaced(loader, "get_device_name" + "_as_file_name" * (name == "vllm"), lambda: "AMD_Instinct_MI300X"):
        return found | {{f"shipped {{m}}": real.chosen(shape(m, 4096, 1792, 8, 2)) for m in (1, 4096)}}

before = chosen()
with real.reading(folder):
    after = chosen()

def keeps_the_folder(action):
    with real.reading(folder), suppress(TypeError):
        try:
            action()
        finally:
            kept.append(os.environ.get(real.files.variable) == folder)

def launch(hidden):
    layer = shape(3, hidden, 64, 4, 2)
    real.run(layer, None, "", *Bench(Machine(cpu_device()), Settings()).case(layer).args)

kept, manager = [], getattr(import_module(module_name(real.files.lora[0])), real.files.lora[1])
for action in (lambda: launch(256), lambda: launch(128), manager):
    keeps_the_folder(action)
print(json.dumps([{{call: after[call] for call in after if after[call] != before[call]}}, after["shipped 1"], kept]))
"""


@pytest.fixture
def env():
    return fresh(standins.environment("engines", STANDIN_ENGINES=PACKAGES, PATH=os.environ["PATH"]))


@pytest.mark.parametrize("name", SPACES)
def test_every_format_passes_the_reference_and_spoilt_weights_do_not(env, name):
    source = f"""
        from dataclasses import replace
        from tuner.core.machine import Machine, cpu_device
        from tuner.core.settings import Settings
        from tuner.measure.bench import Bench
        from tuner.ops.registry import OPERATIONS

        op, machine, faults = OPERATIONS["{name}_moe"], Machine(cpu_device()), []
        family, bench = op.families[0](machine), Bench(machine, Settings())
        for shape in (*op.examples, replace(op.examples[1], ep=2, pad1={128 * (name == "vllm")})):
            launcher, case = family.bind(shape, family.default(shape)), bench.case(shape)
            bench.check(shape, launcher)
            spoilt = case.operands | {{"w2": case.operands["w2"].roll(1, 0)}}
            faults.append(case.judge(launcher(*spoilt.values()), launcher.arithmetics).fault)
        print(json.dumps([faults, len(list(family.history()))]))
    """
    faults, shipped = python(source, env)
    assert len(faults) == 8 and all(faults) and shipped > 5000


@pytest.mark.parametrize("name", SPACES)
def test_its_loader_takes_our_file_at_the_tuned_size_and_all_else_stays(env, name):
    space = write(f"{name}_triton_moe.toml", "[parameters]", *FIXED, *SPACES[name])
    found = json.loads(run("tune", f"{name}_moe:3x256x64x4x2", "--space", space, "--json", env=env).stdout)
    assert [proof["ok"] for proof in found["verified"]] == [True] and len(rows(f"out/{name}_moe_tuned.csv")) == 1

    # It stands for the server, which needs a GPU.
    server = write(name, f"#!{sys.executable}", "import json", LOADED.format(name=name))
    server.chmod(0o700)
    done = subprocess.run(
        [sys.executable, "-m", "tuner", "run", "out", "--", f"./{name}", "serve"], env=env, capture_output=True
    )
    changed, shipped, kept = json.loads(done.stdout.splitlines()[-1])
    assert kept == [True, False, False] and b"size 128" in done.stderr and b"with LoRA" in done.stderr
    assert list(changed) == ["ours 3"] and "waves_per_eu" in shipped[0]
    tiles = [(config["BLOCK_SIZE_N"], config["BLOCK_SIZE_K"], config["num_warps"]) for config in changed["ours 3"]]
    assert tiles == {"vllm": [(256, 128, 8)], "sglang": [(128, 256, 8), (256, 64, 8)]}[name]


@pytest.mark.parametrize("name", SPACES)
def test_a_process_without_a_gpu_compiles_the_very_kernels_that_a_launch_asks_for(env, name):
    source = f"""
        import os, sys
        from tuner.core.machine import MI355X, Machine, cpu_device
        from tuner.core.settings import Settings
        from tuner.measure.bench import Bench
        from tuner.measure.device_worker import skip_uncompiled
        from tuner.ops.registry import OPERATIONS
        from tuner.runners.compiler import Compiler
        from tuner.search.spaces import load_spaces

        op, machine = OPERATIONS["{name}_moe"], Machine(MI355X)
        shape, family, compiler = op.examples[0], op.families[0](machine), Compiler(op.families)
        candidate = family.candidates(shape, load_spaces({{family.name: family}})[family.name])[0]
        launcher, args = family.bind(shape, candidate), Bench(Machine(cpu_device()), Settings()).case(shape).args

        def cached():
            return len([name for _, _, names in os.walk("cache") for name in names if name.endswith(".hsaco")])

        compiler.compile(machine, shape, candidate)
        launches, counts = skip_uncompiled(family.watched_kernels, launcher, args), [cached()]
        compiler._compiled.clear()  # this process has just played the GPU's worker
        compiler.compile(machine, shape, candidate, launches)
        counts.append(cached())
        getattr(sys.modules[launches[0].module], launches[0].name).device_caches.clear()
        launcher(*args)
        print(json.dumps([*counts, cached()]))
    """
    assert python(source, {**env, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": "cache"}) == [0, 2, 2]


@needs_aiter
def test_vllm_is_seen_to_run_qwens_experts_on_its_own_kernel():
    seen = observe(*VLLM, model(QWEN), "-tp", 8, "--max-num-seqs", 4, "--max-num-batched-tokens", 16, tree=NEWEST)
    assert calls(seen, 4)["mlp.experts.routed_experts"] == (
        3,
        "table",
        "vllm_moe:4x4096x192x128x8:quant=fp8_block:group=64",
    )


@needs_aiter
def test_a_launch_command_goes_through_tuning_the_steps_and_the_second_asking_to_env_sh(tmp_path):
    tree, variables = real_aiter.prepare(NEWEST, tmp_path / "aiter")
    env = standins.environment("real_aiter", tree, STANDIN_ENGINES=PACKAGES, **variables)
    small = {name: value for name, value in QWEN.items() if name != "quantization_config"}
    small |= {"hidden_size": 256, "moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    space = write(
        "vllm_triton_moe.toml", "[gfx950]", *FIXED, *SPACES["vllm"], "waves_per_eu = 2", "matrix_instr_nonkdim = 16"
    )
    flags = ("--moe-backend", "triton", "--max-num-seqs", 2, "--max-num-batched-tokens", 16)
    command = (f"PYTHONPATH={tree}", *VLLM, model(small), *flags)
    found = json.loads(run("tune", "--op", "vllm_moe", "--space", space, "--json", "--", *command, env=env).stdout)
    assert not found["asked_again"]["problems"] and all(step["saved_ms"] > 0 for step in found["model"]["steps"])
    shell = ["sh", "-c", '. out/env.sh && printf %s "$VLLM_TUNED_CONFIG_FOLDER"']
    folder = subprocess.check_output(shell, env={**env, "AITER_TUNER_PYTHON": sys.executable}, text=True)
    (path,) = Path(folder).glob("*.json")
    tuned = [batch for batch, config in json.loads(path.read_text()).items() if config["num_stages"] == 1]
    assert tuned == [row["tokens"] for row in rows("out/vllm_moe_tuned.csv")] and "16" in tuned


@needs_aiter
def test_sglang_is_seen_to_share_them_out():
    flags = ("--tp", 4, "--ep", 2, *TRITON_ONLY)
    seen = observe(*SGLANG, model(QWEN), *flags, "--cuda-graph-bs-decode", 4, "--chunked-prefill-size", 16, tree=NEWEST)
    assert calls(seen, 4)["mlp.experts"] == (3, "table", "sglang_moe:4x4096x768x64x8:quant=fp8_block:group=128:ep=2")


@needs_aiter
@pytest.mark.parametrize("hidden", [4096, 2048])
@pytest.mark.parametrize("name", SPACES)
def test_the_real_server_keeps_the_folder_only_for_the_layer_that_was_tuned(name, hidden):
    family, overlay = OPERATIONS[f"{name}_moe"].families[0], Path("overlay").absolute()
    layer = family.asked_as(family.shape_type(1, hidden, 384, 128, 8, "fp8_block", 128))
    write_folders(overlay, {family.files: Folder({"configs/triton_3_6_0/other.json": "{}"}, [layer])}, Server(None))
    hook, said = overlay / "site/sitecustomize.py", write("said").absolute()
    hook.write_text(hook.read_text().replace("file=sys.stderr", f"file=open({str(said)!r}, 'a'), flush=True"))
    serve = {
        "vllm": (
            *VLLM,
            model(QWEN),
            "-tp",
            4,
            "--moe-backend",
            "triton",
            "--max-num-seqs",
            2,
            "--max-num-batched-tokens",
            16,
        ),
        "sglang": (
            *SGLANG,
            model(QWEN),
            "--tp",
            4,
            *TRITON_ONLY,
            "--cuda-graph-bs-decode",
            2,
            "--chunked-prefill-size",
            16,
        ),
    }
    seen = observe(f"PYTHONPATH={overlay}/site", f"{family.files.variable}={overlay / name}", *serve[name], tree=NEWEST)
    assert any("_moe:2x4096x384x128x8" in call[2] for call in calls(seen, 2).values()), calls(seen, 2)
    assert said.read_text().count("does not get") == said.read_text().count("hidden size 4096") == (hidden != 4096)
