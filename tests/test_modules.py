"""aiter's compiled modules: tuning leaves the installed ones alone, and a winner that needs another ships with it."""

import json
import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

import standins
from support import cli, cli_json, miss, python, rows, run, source, write
from test_native_gemm import overlaid
from tuner.aiter import jit
from tuner.aiter.tree import AiterTree
from tuner.core.merge import shipped_table
from tuner.ops.registry import OPERATIONS
from tuner.tables.built_modules import read_modules

BY_NAME, BY_SHAPE = "a8w8_blockscale:16x128x256", "a8w8_bpreshuffle:16x64x256"
MODULES = ["module_gemm_a8w8_blockscale", "module_gemm_a8w8_bpreshuffle"]
# What the server launches for both shapes, as it is served.
SERVER = """
    import aiter, torch
    from standins import natives
    x, w = torch.ones(16, 256).to(torch.float8_e4m3fn), torch.ones(128, 256).to(torch.float8_e4m3fn)
    aiter.gemm_a8w8_blockscale(x, w, torch.ones(16, 2), torch.ones(1, 2))
    aiter.gemm_a8w8_bpreshuffle(x, w[:64], torch.ones(16, 1), torch.ones(64, 1))
    print(json.dumps([name for name, _ in natives.CALLS]))
"""


def everything_in(tree):
    return {path: path.is_file() and path.read_bytes() for path in tree.rglob("*")}


def prebuilt(directory):
    """The stand-in aiter as an image has it: with modules that were built from its own tables."""
    tree = overlaid(directory)
    for module in MODULES:
        table = shipped_table(OPERATIONS[module.removeprefix("module_gemm_")].table, AiterTree(tree))
        write(tree / f"aiter/jit/{module}.so", table.render().strip())
    write(tree / "aiter/jit/module_attention.so", "not ours")
    return tree


def environment(tree, **more):
    return standins.environment("gfx950", tree, FASTEST="32x64x128", **more)


def sourced(directory, tree, **variables):
    """The status of sourcing env.sh, the directory of modules that it names, and what it said."""
    script = write(
        "both.sh", f". {Path(directory).absolute()}/env.sh || return", "export AITER_CONFIG_JIT=$AITER_JIT_DIR"
    )
    status, found, said = source(script, tree, **{"PATH": environment(tree)["PATH"], **variables})
    return status, found.pop("AITER_CONFIG_JIT", ""), found, said


@pytest.fixture(scope="module")
def _tuned(tmp_path_factory):
    home = tmp_path_factory.mktemp("modules")
    tree = prebuilt(home)
    before = everything_in(tree)
    env = environment(tree, AITER_REBUILD="1", XDG_CACHE_HOME=str(home / "cache"))
    done = run("tune", BY_NAME, BY_SHAPE, "--iters", 1, "--out", home / "out", env=env)
    return home, tree, done.stdout, everything_in(tree) == before


@pytest.fixture
def tuned(_tuned):
    """A copy of the results in out/, and the aiter that they were tuned with."""
    shutil.copytree(_tuned[0] / "out", "out")
    return _tuned[1]


def test_a_winner_that_the_installed_module_lacks_ships_with_one_that_has_it(_tuned, tuned):
    assert _tuned[2].count(" yes ") == 2 and _tuned[3]
    assert sorted(path.stem for path in Path("out/modules").glob("*/*.so")) == MODULES
    status, modules, tables, _ = sourced("out", tuned)
    assert status == 0 and (Path(modules) / "module_attention.so").read_text() == "not ours\n"
    launched = python(SERVER, environment(tuned, AITER_JIT_DIR=modules, **tables))
    assert launched == ["a8w8_blockscale_32x64x128", "a8w8_bpreshuffle_32x64x128"]
    assert sourced("out", tuned, AITER_JIT_DIR=modules)[:2] == (0, modules)
    assert not cli_json("check", "out", "--aiter", tuned)["findings"]


def test_run_gives_the_server_the_modules_or_else_leaves_out_the_rows_that_need_them(tuned):
    shutil.rmtree("out/deploy")
    words = ("run", "out", "--", sys.executable, "-c", f"import json{textwrap.dedent(SERVER)}")
    launched = json.loads(run(*words, env=environment(tuned)).stdout)
    assert launched == ["a8w8_blockscale_32x64x128", "a8w8_bpreshuffle_32x64x128"]
    shutil.rmtree("out/modules")
    said = run("run", "out", "--", "env", env=environment(tuned))
    assert said.stderr.count("lacks its kernel") == 2 and "AITER_" not in said.stdout


def test_our_module_also_holds_the_kernels_of_aiters_own_rows(tuned):
    (about,) = (json.loads(p.read_text()) for p in Path("out/modules").glob("*/*.json") if MODULES[0] in p.read_text())
    assert about["kernels"] == ["a8w8_blockscale_16x64x128", "a8w8_blockscale_32x64x128"]


def test_a_module_is_never_loaded_on_another_gpu_or_rocm_or_by_another_aiter(tuned):
    assert sourced("out", tuned, STANDIN_DEVICE="gfx942:304")[:2] == (0, "")
    assert sourced("out", tuned, STANDIN_DEVICE="gfx950:128")[:2] == (0, "")
    status, modules, tables, said = sourced("out", tuned, PATH=os.defpath)
    assert (status, modules, tables) == (1, "", {}) and "rocminfo does not say" in said

    rocm = str(write("rocm/.info/version", "8.0.0").parents[1].resolve())
    status, modules, tables, said = sourced("out", tuned, ROCM_PATH=rocm)
    assert (status, modules, tables) == (1, "", {}) and "ROCm" in said

    later = shutil.copytree(tuned, Path("later").resolve())
    write(later / "csrc/include/new.h", "// the same tables, and other kernels")
    assert "modules/ was built for another aiter" in sourced("out", later)[3]
    assert cli("deploy", "out", "--aiter", later, code=1).stderr.count("modules/ has none for this aiter") == 2
    assert sourced("out", later)[:2] == (0, "")
    assert [len(rows(path)) for path in sorted(Path("out/deploy").glob("a8w8*.csv"))] == [1, 1]  # aiter's own


def test_a_module_that_lacks_a_kernel_of_the_users_new_table_is_not_used(tuned):
    name, header = "a8w8_bpreshuffle_tuned_gemm.csv", "gfx,cu_num,M,N,K,q_dtype_w,libtype,kernelId,splitK,us,kernelName"
    theirs = write(name, header, "gfx950,256,64,64,256,torch.float8_e4m3fn,ck,1,0,5,a8w8_bpreshuffle_32x64x128")
    os.environ["AITER_CONFIG_GEMM_A8W8_BPRESHUFFLE"] = str(theirs.resolve())
    assert "module_gemm_a8w8_bpreshuffle lacks its kernel" in cli("deploy", "out", "--aiter", tuned, code=1).stderr
    ours = [
        path.stem for path in jit.modules_in(Path(sourced("out", tuned)[1])).values() if "out" in path.resolve().parts
    ]
    assert ours == MODULES[:1]


def test_a_damaged_module_is_not_used(tuned):
    for path in Path("out/modules").glob("*/*.so"):
        path.write_bytes(path.read_bytes()[:10])
    assert cli("deploy", "out", "--aiter", tuned, code=1).stderr.count("lacks its kernel") == 2


def test_an_aiter_that_has_yet_to_build_the_module_does_so_from_our_table_and_elsewhere(tuned):
    shutil.rmtree("out/modules")
    plain = overlaid(Path("plain").resolve())
    cli("deploy", "out", "--aiter", plain)
    status, modules, tables, _ = sourced("out", plain)
    launched = python(SERVER, environment(plain, AITER_JIT_DIR=modules, **tables))
    assert status == 0 and all("32x64x128" in name for name in launched) and not list(plain.rglob("*.so"))


def test_a_row_whose_module_does_not_build_is_held_back_and_the_next_run_builds_it():
    tree = prebuilt(Path.cwd())
    done = run("tune", BY_NAME, "--iters", 1, env=environment(tree, STANDIN_BROKEN_BUILD=MODULES[0]), code=1)
    assert f"{MODULES[0]} could not be built" in done.stdout and not rows("out/a8w8_blockscale_tuned_gemm.csv")
    run("tune", BY_NAME, "--iters", 1, env=environment(tree))
    assert len(rows("out/a8w8_blockscale_tuned_gemm.csv")) == len(list(Path("out/modules").iterdir())) == 1


def test_a_module_that_goes_by_shapes_is_built_again_without_a_row_that_failed(use):
    tree = prebuilt(Path.cwd())
    failing = {"fault": "wrong"}
    runner = use(
        lambda shape, c: 5.0 if "32x64" in str(c) else 9.0, lambda key: failing if key.shape.n == 128 else {}, tree
    )
    runner.families = {family.name: family(runner.machine) for family in OPERATIONS["a8w8_bpreshuffle"].families[:1]}
    cli("tune", BY_SHAPE, "a8w8_bpreshuffle:16x128x256", code=1)
    (about,) = (json.loads(path.read_text()) for path in Path("out/modules").glob("*/*.json"))
    assert len(about["added"]) == 1 and "16x64x256" in about["added"][0]


def test_a_link_to_a_module_that_is_gone_is_removed_so_that_no_build_is_written_through_it():
    installed = write("installed/module_a.so").resolve()
    jit.link_modules(Path("ours"), {"module_a": installed}, installed.parent)
    installed.unlink()
    jit.link_modules(Path("ours"), {}, installed.parent)
    assert not Path("ours/module_a.so").is_symlink()


def test_a_tuning_module_that_was_built_for_several_architectures_is_built_again():
    tree = prebuilt(Path.cwd())
    write(tree / "aiter/jit/module_one_tune.so", "hipv4-amdgcn-amd-amdhsa--gfx950")
    write(tree / "aiter/jit/module_both_tune.so", "hipv4-amdgcn-amd-amdhsa--gfx942", "hipv4-amdgcn-amd-amdhsa--gfx950")
    script = """
        import os
        from tuner.measure.private_aiter import open_machine
        open_machine()
        print(json.dumps([os.listdir(os.environ["AITER_JIT_DIR"]), os.environ.get("AITER_REBUILD")]))
    """
    linked, rebuilds = python(script, environment(tree, AITER_REBUILD="1"))
    assert [name for name in linked if "_tune" in name] == ["module_one_tune.so"] and rebuilds is None


@pytest.mark.parametrize(("variable", "value"), [("GPU_ARCHS", "gfx950;gfx942"), ("CU_NUM", "80")])
def test_a_variable_that_makes_aiter_take_the_gpu_for_another_stops_the_run(real, variable, value):
    done = run("tune", "16x64x256", env={**real[1], variable: value}, code=1)
    assert f"under {variable}={value}, aiter takes" in done.stderr


def test_a_run_leaves_a_read_only_aiter_byte_for_byte_as_it_was(real):
    tree = shutil.copytree(
        real[0], Path("image").resolve(), symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
    )
    (tree / "csrc").unlink()
    shutil.copytree(real[0] / "csrc", tree / "csrc", ignore=shutil.ignore_patterns("__pycache__"))
    (tree / "aiter/jit/flydsl_cache").mkdir()
    write(tree / "aiter/jit/module_deepgemm_opus.so", "-1")
    table = tree / "aiter/configs/bf16_tuned_gemm.csv"
    twice = [path for path in tree.glob("aiter/configs/model_configs/*_bf16_tuned_gemm.csv") if rows(path)][:1]
    for path in twice:  # aiter's own merge would rewrite both
        shutil.copy(path, table.parent / "model_configs/again_bf16_tuned_gemm.csv")
    for path in (tree, *(path for path in tree.rglob("*") if not path.is_symlink())):
        path.chmod(path.stat().st_mode & ~0o222)
    before = everything_in(tree)
    env = {name: value for name, value in real[1].items() if name not in ("AITER_JIT_DIR", "PYTHONDONTWRITEBYTECODE")}
    env |= {"PYTHONPATH": env["PYTHONPATH"].replace(str(real[0]), str(tree)), "FASTEST": "opus 2|_64x128x128"}
    shapes = (
        "bf16:32x512x1024",
        "a8w8_blockscale:16x256x512",
        "--family",
        "aiter_*_ck",
        "--family",
        "aiter_bf16_[to]*",
    )
    done = run("tune", *shapes, "--trials", 12, "--iters", 1, env=env)
    assert done.stdout.count(" yes ") == 2 and everything_in(tree) == before


def test_a_module_of_format_1_opens():
    shutil.copytree(standins.HERE.parent / "samples/format1/modules", "out/modules")
    write("out/modules/0123456789abcdef/module_gemm_a8w8.so", "a8w8_rowwise_a")
    (module,) = read_modules(Path("out"))
    assert (module.about.gfx, module.about.added) == ("gfx950", ("a8w8:16x64x256 a8w8_rowwise_a",))


def test_each_release_of_the_service_has_its_module_and_regen_builds_one_that_is_gone(use):
    tree = prebuilt(Path.cwd())
    runner = use(lambda shape, c: 5.0 if "32x64" in str(c) else 9.0, tree=tree)
    runner.families = {family.name: family(runner.machine) for family in OPERATIONS["a8w8_blockscale"].families[:1]}
    write("serve.toml", 'follow = "s.log"', 'out = "served"')
    for batches in ((16,), (16, 64)):
        write("s.log", *(miss(m, 128).replace("a4w4_", "a8w8_") for m in batches))
        cli("serve", "serve.toml", "--once")
        module = Path(sourced("served/current", tree)[1], f"{MODULES[0]}.so")
        assert module.resolve().is_relative_to(Path("served/current").resolve()) and "32x64x128" in module.read_text()

    write("regen.toml", f'sources = ["{BY_NAME}"]', 'out = "made"')
    cli("regen", "regen.toml")
    shutil.rmtree("made/modules")
    cli("regen", "regen.toml")
    assert len(list(Path("made/modules").glob("*/*.so"))) == 1
