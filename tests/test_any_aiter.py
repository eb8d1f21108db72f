"""An aiter that we have not read: reformatted, renamed, later, or with kernels that we have never seen."""

import ast
import json
import random
import re
import shutil
from pathlib import Path

import pytest
from test_moe_catalogue import family_of, offered, rewrite, snapshot, typed

import standins
from support import FP4, MOE_HEADER, MOE_TABLE, cli, cli_json, mentions, miss, moe_row, python, rows, run, write
from test_aiter_moe import BLOCKS, TINY, trial_outcomes
from test_native_gemm import HEADERS, PLAIN, findings, machine, overlaid
from tuner.aiter import capabilities
from tuner.aiter.capabilities import BF16_OP, MOE_OP
from tuner.aiter.definitions import load_definitions
from tuner.aiter.tree import AiterTree
from tuner.core.table import Key, read_table
from tuner.ops.family import available
from tuner.ops.faults import without_faults
from tuner.ops.gemm.a8w8.tables import BlockscaleBpreshuffleShape, BpreshuffleShape
from tuner.ops.gemm.bf16.table import BF16_TABLE, Bf16Shape
from tuner.ops.gemm.shape import FP8
from tuner.ops.moe.serving import masked_topk
from tuner.ops.moe.shape import MoeCall, pad_tokens
from tuner.ops.registry import families_on
from tuner.search.spaces import aiter_answers, load_spaces

BF16 = "bf16_tuned_gemm.csv"
SIZES = {"M": "32", "N": "2048", "K": "1024"}
MOE_TYPES = [
    ("fp4", "fp4", "per_1x32"),
    ("fp8", "fp4", "per_1x32"),
    ("bf16", "int4", "per_1x32"),
    ("fp8", "fp8", "per_1x128"),
]


def plan_for(root):
    """All that a plan takes from an aiter, and what it says is unknown."""
    here, tree = machine(root), AiterTree(root)
    families = available(family for family in families_on(here).values() if family.name.startswith("aiter"))
    spaces, plan = load_spaces({family.name: family for family in families}), {}
    for family in families:
        if family.name == "aiter_moe":
            shapes = [typed(q_dtype_a=a, q_dtype_w=w, q_type=quant) for a, w, quant in MOE_TYPES]
            shapes.append(shapes[0].with_call({"bias": "1"}))
        else:
            shapes = [family.table.shape_type.from_cells({**SIZES, "heads": "16"})]
        space = {key: values if family.in_aiter else values[-2:] for key, values in spaces[family.name].items()}
        plan[family.name] = [hash(tuple(family.candidates(shape, space))) for shape in shapes if family.does(shape)]
        plan[family.table.op] = family.table.loader_reads_gfx(tree)
    moe = tree.capabilities.moe
    plan["keys"] = [*(pad_tokens(n, tree) for n in (3, 1500, 50_000)), masked_topk(9, tree), moe.ignores_activation]
    plan["calls"] = [moe.options, moe.switches, moe.bf16_bound, tree.capabilities.triton.has_bound_of_one]
    unknowns = [warning for family in families if family.in_aiter for warning in family.warnings()]
    return plan, [*unknowns, *(unknown for answers in aiter_answers(here, families) for unknown in answers.unknowns())]


def names_that_we_use(tree):
    """Each variable and function of the tree's that our source spells in a string, with the files that have it."""
    ours = (
        ast.parse(path.read_text())
        for part in ("aiter", "ops")
        for path in (standins.HERE.parents[1] / "tuner" / part).rglob("*.py")
    )
    strings = {node.value for module in ours for node in ast.walk(module) if isinstance(node, ast.Constant)}
    words = {
        word for text in strings if isinstance(text, str) and " " not in text for word in re.findall(r"\w{6,}", text)
    }
    defined = set()
    for path in tree.rglob("*.py"):
        for node in ast.walk(module := ast.parse(path.read_text())):
            defined |= {node.name} if isinstance(node, ast.FunctionDef) else set()
        defined |= {
            node.id
            for s in module.body
            if isinstance(s, ast.Assign | ast.AnnAssign)
            for node in ast.walk(s)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }
    public = re.compile(
        r"fused_moe|gemm_a\w+|get_gfx|get_cu_num|get_rocm_arch|get_shared_memory_per_block"
    )  # engines import these
    return sorted(name for name in defined & words if "_" in name and not public.fullmatch(name))


def renamed(base, name, copy):
    tree = shutil.copytree(base, Path(copy).resolve(), copy_function=lambda old, new: Path(new).symlink_to(old))
    for path in tree.rglob("*.py"):
        text, count = re.subn(rf"(?<![\"'\w]){name}\b", "_hidden", path.read_text())
        if count:
            path.unlink()
            path.write_text(text)
    return tree


# Those that our readers once went by, or that stand where one of theirs did.
OTHER_NAMES = ["_flydsl_stage1_wrapper", "is_cktile2", "is_flydsl2_layout", "_is_mxfp4_kname", "_SUFFIX_RE", "K_elems"]
OTHER_NAMES += ["_register_all_configs", "selection_filter", "ACT_OP_MAP", "bf16_fp8_bound", "STANDARD_M_BOUNDS"]
OTHER_NAMES += ["_ACT_TYPE_DISABLED_KEY", "is_ep", "stage2_has_bias", "compute_splitk_params"]


def test_reformatting_an_aiter_changes_no_plan(any_aiter):
    before, tree = plan_for(any_aiter[0]), snapshot(any_aiter[0])
    for path in tree.rglob("*.py"):  # other quotes and line breaks, no comments, and `x = x - y` for `x -= y`
        path.write_text(re.sub(r"(?m)^( +)topk -= ", r"\1topk = topk - ", ast.unparse(ast.parse(path.read_text()))))
    assert plan_for(tree) == before


@pytest.mark.parametrize("part", range(2))
def test_renaming_a_private_name_leaves_each_plan_unchanged_or_says_what_is_unknown(any_aiter, part):
    base = snapshot(any_aiter[0])
    (before, known_before), text = plan_for(base), "".join(path.read_text() for path in base.rglob("*.py"))
    names = sorted({*names_that_we_use(base), *(name for name in OTHER_NAMES if name in text)})
    random.Random(0).shuffle(names)
    assert len(names) >= 8
    silent = []
    for index, name in list(enumerate(names))[part::2]:
        plan, unknowns = plan_for(renamed(base, name, f"copy{index}"))
        if plan != before and not any("unknown" in line for line in set(unknowns) - set(known_before)):
            silent.append((name, [key for key in before if plan.get(key) != before[key]]))
    assert silent == []


def test_a_stock_release_has_no_unknown_and_does_what_its_source_says(real):
    assert plan_for(real[0])[1] == []
    script = """
        from tuner.measure.private_aiter import open_machine
        print(json.dumps(dict(open_machine().aiter.observed)))
    """
    here, observed = machine(real[0]), python(script, real[1])
    read = {q: a for answers in aiter_answers(here, families_on(here).values()) for q, a in answers.given.items()}
    assert len(observed.keys() & read.keys()) >= 10
    assert {question: answer for question, answer in observed.items() if read.get(question, answer) != answer} == {}


def test_what_aiter_is_seen_to_do_outranks_its_source():
    def ignores_activation(form):
        env = standins.environment("gfx950", standins.AITER_TREE, STANDIN_FORM=form)
        answers = json_of(run("doctor", "--json", env=env))["capabilities"]
        return answers[capabilities.Question.IGNORES_ACTIVATION], answers[capabilities.Question.HAS_GFX(MOE_OP)]

    assert [ignores_activation(form) for form in ("pair gfx enum", "plain")] == [("yes", "yes"), ("no", "no")]


def json_of(done):
    return json.loads(done.stdout)


def test_an_unknown_is_shown_by_doctor_the_plan_and_the_run_with_its_cost():
    tree = shutil.copytree(standins.AITER_TREE, Path("tree").resolve())
    rewrite(
        tree / MOE_OP,
        r"\ndef get_padded_M\(tokens\):\n",
        "\nfrom standins.natives import CALLS\ndef get_padded_M(tokens):\n    len(CALLS)\n",
    )
    env, words = (
        standins.environment("gfx950", tree),
        "unknown whether we can follow how fused_moe pads a token count, so our keys",
    )
    assert "unknown" in json_of(run("doctor", "--json", env=env))["capabilities"].values()
    planned = cli_json("tune", "4x512x256x4x2", "--dry-run", "--device", "gfx950", "--aiter", tree)
    assert any(words in warning for warning in planned["warnings"]) and planned["shapes"][0]["candidates"] > 4
    assert words in run("tune", "4x512x256x4x2", "--family", "aiter_moe", "--trials", 2, "--iters", 1, env=env).stderr


def test_a_lookup_that_has_moved_refuses_its_shapes_with_the_cause():
    tree = renamed(standins.AITER_TREE, "get_GEMM_config", "tree")
    done = run("tune", "16x64x256", "--family", "aiter_asm", env=standins.environment("gfx950", tree), code=2)
    assert "it is unknown how this aiter looks up the rows of a4w4" in done.stderr


def test_kernels_that_a_loop_or_a_call_adds_to_a_list_are_seen():
    path = write(
        "kernels.py",
        "import absent",
        "kernels = {0: 'a'}",
        "for index in (1, 2):",
        "    kernels[index] = 'b'",
        "def register():",
        "    kernels.update({3: 'c'})",
        "register()",
        "absent.start()",
    )
    assert list(load_definitions(path, ["kernels"])["kernels"]) == [0, 1, 2, 3]


def test_an_aiter_with_a_library_that_we_have_never_seen_gets_a_better_row_than_it_shipped():
    tree = overlaid(Path.cwd())
    shipped = (f"gfx950,256,{m},64,256,{PLAIN},wave,{m},0,5,wave_t{m},{m // 16}" for m in (16, 32, 64))
    write(tree / "aiter/configs" / BF16, f"{HEADERS['bf16']},waves", *shipped)
    moe = (moe_row(token, "512,256,4,2", FP4, 32, 0, f"wave_a_{token}x64,wave_b_{token}x64") for token in (4, 8, 16))
    write(tree / "aiter/configs/model_configs/wave_tuned_fmoe.csv", MOE_HEADER, *moe)
    env = standins.environment("gfx950", tree, FASTEST="wave_t64|wave_a_16")
    commands = [("tune", "bf16:16x64x256"), ("tune", "4x512x256x4x2", "--family", "aiter_moe", "--trials", 8)]
    assert all(" yes " in run(*command, "--iters", 1, env=env).stdout for command in commands)
    (gemm,), (experts,) = rows(f"out/{BF16}"), rows(f"out/{MOE_TABLE}")
    assert [gemm[column] for column in ("M", "libtype", "kernelName", "waves")] == ["16", "wave", "wave_t64", "4"]
    assert (experts["token"], experts["kernelName1"]) == ("4", "wave_a_16x64")
    assert [row["kernelName"] for row in rows(f"out/deploy/{BF16}")] == ["wave_t64", "wave_t32", "wave_t64"]

    tables = [Path("out", name).read_bytes() for name in (BF16, MOE_TABLE)]
    for command in commands:
        run(*command, "--iters", 1, env=env)
    assert [Path("out", name).read_bytes() for name in (BF16, MOE_TABLE)] == tables
    assert run("verify", "out", env=env).stdout.count(" table ") == 2
    said = run("check", "out", env=env).stdout
    assert said.count("cannot judge 1 rows") == 2 and "0 errors" in said
    run("report", "out", env=env)


def test_a_row_of_the_users_is_tried_for_other_shapes():
    tree = overlaid(Path.cwd())
    theirs = write("theirs.csv", HEADERS["bf16"], f"gfx950,256,64,128,256,{PLAIN},wave,1,0,5,wave_mine")
    env = standins.environment("gfx950", tree, FASTEST="wave_mine", AITER_CONFIG_GEMM_BF16=str(theirs.resolve()))
    run("tune", "bf16:16x64x256", "--iters", 1, env=env)
    assert [row["kernelName"] for row in rows(f"out/{BF16}")] == ["wave_mine"]


def test_a_borrowed_row_that_aiter_passes_over_does_not_win_with_the_time_of_the_default():
    tree = overlaid(Path.cwd())
    slow = f"gfx950,256,16,64,256,{PLAIN},wave,1,0,5,wave_slow"
    write(tree / "aiter/configs" / BF16, HEADERS["bf16"], slow, f"gfx950,256,32,64,256,{PLAIN},gone,1,0,5,gone_a")
    rewrite(tree / BF16_OP, r"clock.spend\(500\)", "clock.spend(1)")
    run("tune", "bf16:16x64x256", "--iters", 1, env=standins.environment("gfx950", tree))
    assert [trial["status"] for trial in rows("out/trials.csv") if trial["family"] == "borrowed_row"] == ["unsupported"]
    assert [row["libtype"] for row in rows(f"out/{BF16}")] == ["torch"]


def test_a_later_column_of_whole_numbers_is_filled_with_zeros_as_aiter_fills_it():
    lines = (
        f"gfx950,256,16,64,256,{PLAIN},torch,0,0,5,native,2,mine",
        f"gfx950,256,32,64,256,{PLAIN},torch,0,0,5,native",
    )
    later = read_table(write("later.csv", f"{HEADERS['bf16']},waves,note", lines[0]), BF16_TABLE)
    merged = later.updated(read_table(write("earlier.csv", HEADERS["bf16"], lines[1]), BF16_TABLE).rows)
    assert [(row["waves"], row["note"]) for row in rows(write("both.csv", merged.render().strip()))] == [
        ("2", "mine"),
        ("0", ""),
    ]


def copy_of(real):
    """A copy of a real aiter to change, and the environment in which it runs."""
    tree = shutil.copytree(real[0], Path("later").resolve(), symlinks=True)
    return tree, {**real[1], "PYTHONPATH": real[1]["PYTHONPATH"].replace(str(real[0]), str(tree))}


def test_hipblaslt_is_searched_by_default_and_its_rows_hold_for_one_build(real):
    tree, env = copy_of(real)
    # Later releases pass over a row whose name is not its solution's.
    named = 'str(config["kernelName"]) in ("nan", "Cijk_%d" % config["solidx"])'
    test = rf'\1assert not config or config["libtype"] != "hipblaslt" or {named}\n\g<0>'
    rewrite(tree / BF16_OP, r"( {8})if config is not None:", test)
    arguments = ("tune", "bf16:16x512x256", "bf16:32x512x256", "--family", "*hipblaslt", "--iters", 1)
    done = json_of(run(*arguments, "--json", env={**env, "FASTEST": "7013"}))
    assert {shape["trials"] for shape in done["shapes"]} == {10}  # the default, its own choice, and the eight fastest
    assert {(row["solidx"], row["kernelName"]) for row in rows(f"out/{BF16}")} == {("7013", "Cijk_7013")}

    write("rocm/.info/version", "8.0.0")
    said = run("deploy", "out", env={**env, "ROCM_HOME": str(Path("rocm").resolve())}, code=1).stderr
    assert said.count("another build of ROCm numbered its kernel") == 2
    assert not any(row["solidx"] == "7013" for row in rows(f"out/deploy/{BF16}"))

    run(*arguments, "--out", "own", env={**env, "FASTEST": "hipblaslt -1"})
    assert {(row["solidx"], row["kernelName"]) for row in rows(f"own/{BF16}")} == {("-1", "")}


def test_check_clears_the_name_that_the_first_release_gave_to_hipblaslts_rows():
    tree = overlaid(Path.cwd())
    rewrite(tree / BF16_OP, '"wave"', '"hipblaslt"')
    (finding,) = findings("bf16", tree, f"gfx950,256,16,64,256,{PLAIN},hipblaslt,-1,0,5,hipblaslt")
    assert finding.is_fixable
    cli_json("check", BF16, "--fix", "--aiter", tree)
    assert rows(BF16)[0]["kernelName"] == ""


def test_an_opus_row_is_proven_where_aiter_launches_it_by_another_way(real):
    if not mentions(AiterTree(real[0]), BF16_OP, "_opus_tune"):
        pytest.skip("this aiter has no Opus kernels for bf16")
    tree, env = copy_of(real)
    rewrite(tree / "aiter/ops/opus/gemm_op_a16w16.py", r"\b_opus_gemm_a16w16_tune_raw\b", "opus_gemm_a16w16_tune_raw")
    done = run("tune", "bf16:32x512x1024", "--family", "aiter_bf16_opus", "--trials", 3, env={**env, "FASTEST": "opus"})
    assert " yes " in done.stdout and [row["libtype"] for row in rows(f"out/{BF16}")] == ["opus"]
    run("verify", "out", env={**env, "FASTEST": "opus"})


def test_the_bf16_kernels_that_a_later_flydsl_lists_on_the_device_are_searched():
    tree = overlaid(Path.cwd())
    write(
        tree / "aiter/ops/flydsl/gemm_a16w16_policy.py",
        "def get_flydsl_a16w16_configs(m, n, k, dtype, out_dtype, has_bias):",
        "    return [{'block_m': m * scale, 'split_k': split} for scale in (1, 2) for split in (1, 2)]",
    )
    write(
        tree / "aiter/ops/flydsl/gemm_kernels.py",
        "def flydsl_hgemm_kernel_name(*, dtype, out_dtype, config, has_bias):",
        "    return 'flydsl_hgemm_t{block_m}x64x64x2_ks{split_k}_gfx950'.format(**config)",
        "def get_flydsl_hgemm_kernel_params(name):",
        "    return {'block_k': 64} if name.startswith('flydsl_hgemm_t') else None",
    )
    rewrite(tree / BF16_OP, '"wave"', '"flydsl"')
    done = run("tune", "bf16:16x64x256", "--iters", 1, env=standins.environment("gfx950", tree, FASTEST="t32x.*ks2"))
    (row,) = rows(f"out/{BF16}")
    assert (row["kernelName"], row["splitK"]) == ("flydsl_hgemm_t32x64x64x2_ks2_gfx950", "2") and " yes " in done.stdout


def test_the_nt_column_is_tuned_where_aiter_reads_it(real):
    blocks = typed(TINY, **BLOCKS).with_batch(256)
    assert not any("nt" in values for values in offered(family_of(real[0]), blocks))
    tree, env = copy_of(real)
    reading = r'\1block_m = cfg["block_m"]\n\1use_non_temporal_load = bool(cfg.get("nt", 0))'
    rewrite(tree / MOE_OP, r'( {8})block_m = cfg\["block_m"\]', reading)
    hinted = [values for values in offered(family_of(tree), blocks) if values.get("nt") and not values["ksplit"]]
    assert hinted and trial_outcomes([(blocks, hinted[0])], env) == ["ok"]
    assert json_of(run("doctor", "--json", env=env))["capabilities"][capabilities.Question.READS_NT] == "yes"


def test_per_tensor_experts_pass_under_an_expert_mask(real):
    shape = typed(TINY, q_dtype_a="fp8", q_dtype_w="fp8", q_type="per_Tensor")
    masked = shape.with_call(
        MoeCall(global_experts=8, choices=2 + AiterTree(real[0]).capabilities.moe.lowers_masked_topk).cells()
    )
    assert trial_outcomes([(masked, offered(family_of(real[0]), masked)[0])], real[1]) == ["ok"]


def test_trials_that_cannot_work_are_not_offered(real):
    families, tree = families_on(machine(real[0])), AiterTree(real[0])
    spaces = load_spaces(families)

    def values(name, shape):
        listed = [] if families[name].unavailable() else families[name].candidates(shape, spaces[name])
        return [c.values() for c in without_faults(families[name], Key("gfx950", 256, shape), listed)]

    assert {v["splitK"] for v in values("aiter_a8w8_bpreshuffle_cktile", BpreshuffleShape(16, 256, 8192, FP8))} == {0}
    tiles = values("aiter_a8w8_blockscale_bpreshuffle_cktile", BlockscaleBpreshuffleShape(256, 256, 512))
    assert not any("aqrm" in v["kernelName"] for v in tiles)
    needs_a_stream = mentions(tree, "aiter/ops/opus/gemm_op_a16w16.py", "def opus_gemm_workspace_init")
    is_unsafe = needs_a_stream and not mentions(tree, BF16_OP, r"(?m)^[^#\n]*opus_gemm_workspace_init")
    opus = values("aiter_bf16_opus", Bf16Shape(32, 512, 8192))
    assert any(v["splitK"] > 1 for v in opus) == (bool(opus) and not is_unsafe)


def test_flydsl_gemms_go_to_the_compilers_that_need_no_gpu(real):
    family = families_on(machine(real[0]))["aiter_bf16_flydsl"]
    if family.unavailable():
        pytest.skip("this aiter has no FlyDSL GEMMs")
    has_compiler = mentions(family.tree, "aiter/aot/flydsl/gemm.py", "def compile_one_config")
    candidates = family.candidates(Bf16Shape(64, 2048, 7168), load_spaces({family.name: family})[family.name])
    assert family.needs_compiling(candidates[0]) == has_compiler
    # Its five stages of sixteen loads are more than a wave can wait for.
    overlong = re.compile("gemm7_.*_t64x64x64_.*_m_warp1_block_n_warp1_block_k_warp1")
    assert not any(overlong.search(str(candidate)) for candidate in candidates)


def test_a_lookup_that_spells_the_activation_out_at_the_last_moment_tells_activations_apart():
    tree = shutil.copytree(standins.AITER_TREE, Path("tree").resolve())
    assert AiterTree(standins.AITER_TREE).capabilities.moe.ignores_activation
    rewrite(
        tree / MOE_OP, r"    row = None if is_dropped", r"    spelt = key(activation)[:7] + (str(activation),)\n\g<0>"
    )
    assert not AiterTree(tree).capabilities.moe.ignores_activation


@pytest.mark.parametrize("batches", [(8192,), (16, 8192)])
def test_a_log_with_only_the_first_miss_of_each_layer_says_that_it_lacks_the_batch_sizes(batches):
    log = write("server.log", *(miss(m, n) for m in batches for n in (64, 128, 256, 512)))
    assert ("each layer has one batch size" in cli("shapes", log).stderr) == (len(batches) == 1)
