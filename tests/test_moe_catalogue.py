"""What we read of aiter's MoE kernels: the space, its warnings and `check`. Nothing here imports aiter."""

import re
import shutil
from pathlib import Path

import pytest

import standins
from support import FP4, FP8, MOE_HEADER, MOE_KEY, MOE_TABLE, cli, cli_json, mentions, moe_row, rows, write
from tuner.aiter.capabilities import MOE_OP
from tuner.aiter.tree import AiterTree
from tuner.core.candidate import Candidate
from tuner.core.layers import CallOptions
from tuner.core.machine import Device, Machine
from tuner.core.merge import merge_over_shipped, shipped_paths
from tuner.core.table import read_table
from tuner.ops.moe import table as moe_table
from tuner.ops.moe.aiter_family import AiterMoe
from tuner.ops.moe.catalogue import moe_kernels
from tuner.ops.moe.catalogue.kernel import MoeTypes
from tuner.ops.moe.checks import table_findings
from tuner.ops.moe.serving import settled
from tuner.ops.moe.shape import MoeShape
from tuner.ops.registry import aiter_files
from tuner.ops.tiles import tiles
from tuner.search.spaces import load_spaces, share_held, shipped_winners, space_warnings
from tuner.tables.check.tables import check_table

CASES = Path(__file__).with_name("cases")
DEEPSEEK = MoeShape(16, 7168, 256, 257, 9)
MASKED = {"global_experts": "513", "shared_experts": "1", "choices": "9"}
GEMM1, NAMES = "aiter/ops/flydsl/mxfp4_gemm1_kernels.py", "aiter/ops/flydsl/mxfp4_kname.py"
SORT_SHAPES = "csrc/kernels/mxfp4_moe/moe_aux/codegen/gen_instances.py"


def family_of(tree, gfx="gfx950", cu_num=256, has_flydsl=True):
    return AiterMoe(Machine(Device(gfx, cu_num), aiter=AiterTree(Path(tree).resolve()), has_flydsl=has_flydsl))


def offered(family, shape=DEEPSEEK, **narrowed):
    space = load_spaces({family.name: family})[family.name] | narrowed
    return [candidate.values() for candidate in family.candidates(shape, space)]


def typed(shape=DEEPSEEK, **cells):
    return MoeShape.from_cells(shape.cells() | cells)


def snapshot(tree, name="copy"):
    """All that a coordinator on another machine gets of the tree."""
    for relative, content in AiterTree(tree).snapshot(aiter_files()).items():
        Path(name, relative).parent.mkdir(parents=True, exist_ok=True)
        Path(name, relative).write_bytes(content)
    return Path(name).resolve()


def rewrite(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), flags=re.DOTALL)
    assert count, pattern
    path.write_text(text)


def findings(path, *options, code=0):
    return [(f["line"], f["level"], f["cause"]) for f in cli_json("check", path, *options, code=code)["findings"]]


def require_mxmoe(tree):
    if not mentions(AiterTree(tree), MOE_OP, "_is_mxfp4_kname"):
        pytest.skip("this aiter has no mxmoe kernels")


def test_the_space_holds_the_shipped_winners(any_aiter):
    for gfx, cu_num in (("gfx950", 256), ("gfx942", 304), ("gfx942", 80)):
        family = family_of(any_aiter[0], gfx, cu_num)
        winners = shipped_winners(family.machine, moe_table.MOE_TABLE)
        share = share_held(family.machine, winners)
        assert share.held >= 0.98 * share.total and (share.total or gfx == "gfx942")
        assert [row.origin for row in share.lacking if not row.key.shape.unusual_cells()] == []
        assert space_warnings(family.machine, [family]) == []


def test_a_space_lists_what_it_offers_and_only_rows_that_aiter_launches(any_aiter):
    family = family_of(any_aiter[0])
    space = load_spaces({family.name: family})[family.name]
    candidates = family.candidates(DEEPSEEK, space)
    assert len(set(candidates)) == len(candidates)
    assert all(
        family.offers(DEEPSEEK, space, c) and family.from_cells(family.to_cells(c)) == c for c in candidates[::37]
    )
    assert not family.offers(typed(model_dim="160"), space, next(c for c in candidates if "flydsl" in str(c)))

    kernels = moe_kernels(family.tree, MoeTypes.of("gfx950", DEEPSEEK)).listed
    pairs = [v for v in offered(family) if {v["kernelName1"], v["kernelName2"]} <= kernels.keys()]
    assert all(kernels[v["kernelName1"]].block_m == kernels[v["kernelName2"]].block_m == v["block_m"] for v in pairs)

    def plain(values):
        return [v for v in values if "flydsl" not in str(v) and "run_1stage" not in v]

    is_forced = mentions(family.tree, MOE_OP, "AITER_FLYDSL_FORCE")
    assert bool(plain(offered(family))) != is_forced
    without = family_of(any_aiter[0], has_flydsl=False)
    assert {v["kernelName1"][:6] for v in plain(offered(without))} == {"cktile", "moe_ck"}
    assert "cktile" not in str(offered(without, typed(inter_dim="384")))
    first = [c.values() for c in family.always_tried(candidates)]
    assert any("run_1stage" in v for v in first) and len(first) < 40


def test_kernels_that_fail_under_a_mask_are_left_out(any_aiter):
    family = family_of(any_aiter[0])
    for shape in (DEEPSEEK, typed(q_dtype_a="fp8")):
        masked = offered(family, shape.with_call(MASKED), block_m=(16, 128))
        names = [(v, f"{v['kernelName1']} {v['kernelName2']}") for v in offered(family, shape, block_m=(16, 128))]
        assert masked == [v for v, both in names if not (re.search("mxmoe|opus_moe2", both) or v.get("flat"))]
    has_flat = mentions(family.tree, "hsa/gfx950/fmoe/silu/fmoe_bf16_pertokenMXfp4_g1u1_silu.csv", "flat")
    assert any(v.get("flat") for v in offered(family, block_m=(16,))) == has_flat


def test_a_type_without_kernels_is_refused_with_the_reason(any_aiter):
    tree = any_aiter[0]
    assert family_of(tree).refusal(DEEPSEEK) is None
    assert "no kernel for Silu experts in FP4 x FP4 on gfx942" in family_of(tree, "gfx942", 304).refusal(DEEPSEEK)
    assert "no kernel for Gelu experts in FP8 x FP4" in family_of(tree).refusal(typed(act_type="Gelu", q_dtype_a="fp8"))
    has_layouts = mentions(AiterTree(tree), MOE_OP, "gate_mode")
    assert ("never looks up" in (family_of(tree).refusal(typed(q_dtype_a="bf16")) or "")) != has_layouts
    assert (family_of(tree).refusal(typed(act_type="Swiglu", q_dtype_a="bf16")) is None) == has_layouts
    blocks = typed(q_dtype_a="fp8", q_dtype_w="fp8", q_type="per_1x128")
    assert "whose FP8 is torch.float8_e4m3fnuz" in family_of(tree, "gfx942", 304).refusal(blocks)


def test_a_list_that_cannot_be_read_costs_only_its_own_kernels():
    tree = snapshot(standins.AITER_TREE)
    rewrite(tree / "aiter/ops/flydsl/moe_kernels.py", "get_flydsl_(stage1_kernels|kernel_params)", r"renamed_\1")
    family = family_of(tree)
    (warning,) = space_warnings(family.machine, [family])
    assert (
        "FlyDSL MoE kernels are unknown, as their list could not be read (KeyError: 'get_flydsl_stage1_kernels')"
        in warning
    )
    names = {v["kernelName1"] for v in offered(family)}
    assert {"_ZN_fmoe_MXfp4_32x256E", "flydsl_moe1_afp4_wfp4_bf16_t32x64x256"} <= names  # the second from its table
    assert "flydsl_moe1_afp4_wfp4_bf16_t64x64x256" not in names
    table = read_table(write("t.csv", MOE_HEADER, moe_row()), moe_table.MOE_TABLE)
    assert {(f.is_judged, f.is_error) for f in table_findings(table, family.tree)} == {(False, False)}


def test_a_space_that_lacks_the_shipped_winners_is_reported():
    family = family_of(standins.AITER_TREE, has_flydsl=False)
    missing, lacking = space_warnings(family.machine, [family])
    assert "cannot use FlyDSL" in missing and "lacks 1 of the 2 winners" in lacking and "flydsl_moe1_" in lacking


def test_a_changed_list_of_kernels_makes_rows_stale():
    before, after = snapshot(standins.AITER_TREE), snapshot(standins.AITER_TREE, "after")
    rewrite(after / "hsa/gfx950/fmoe/silu/fmoe_bf16_pertokenMXfp4_g1u1_silu.csv", "32x512E", "32x512_pf2E")
    assert AiterTree(before).version() == AiterTree(after).version()
    assert (
        family_of(standins.AITER_TREE).conditions() == family_of(before).conditions() != family_of(after).conditions()
    )


def test_a_later_layout_of_the_source_gives_the_same_space(real):
    """From v0.1.22 mxmoe's variants are in another file under another name, and its shapes have a test of their own."""
    require_mxmoe(real[0])
    tree = snapshot(real[0])
    variants = re.search(r"^_SUPPORTED = (\{.*?^\})", (tree / GEMM1).read_text(), re.DOTALL | re.MULTILINE)[1]
    rewrite(tree / NAMES, r"\nimport re\n", f"\nimport re\nMXFP4_G1_VARIANTS = {{'fp4': {variants}}}\n")
    rewrite(tree / GEMM1, r"\n_SUPPORTED = \{.*?\n\}", "\nfrom aiter.ops.flydsl.mxfp4_kname import MXFP4_G1_VARIANTS")
    rewrite(tree / GEMM1, r"\b_SUPPORTED\b", "MXFP4_G1_VARIANTS['fp4']")
    rewrite(tree / MOE_OP, r"is_flydsl_available", "_always")
    rewrite(tree / MOE_OP, r"\nBLOCK_SIZE_M = ", "\n_covers = aiter.is_mxfp4_moe_shape_supported\nBLOCK_SIZE_M = ")
    with (tree / "aiter/ops/moe_mxfp4_aux.py").open("a") as file:
        file.write("\ndef is_mxfp4_moe_shape_supported(*sizes):\n    return sizes != (385, 7168, 256, 9)\n")

    moved = family_of(tree)
    only = {"kernelName1": ["*mxmoe*"]}
    assert offered(moved, **only) == offered(family_of(real[0]), **only) != []
    assert space_warnings(moved.machine, [moved]) == [] and offered(moved, typed(expert="385"), **only) == []


@pytest.mark.parametrize(("file", "name"), [(GEMM1, "_SUPPORTED = "), (SORT_SHAPES, "SHAPES = ")])
def test_mxmoe_keeps_its_shipped_kernels_when_a_name_is_gone(real, file, name):
    require_mxmoe(real[0])
    tree = snapshot(real[0])
    rewrite(tree / file, f"\n{name}", "\nRENAMED = ")
    family = family_of(tree)
    (warning,) = space_warnings(family.machine, [family])
    assert "mxmoe MoE kernels are unknown" in warning
    assert offered(family, kernelName1=["*mxmoe*"])


def test_mxmoe_is_enumerated_where_it_has_a_sort_kernel(real):
    require_mxmoe(real[0])
    family = family_of(real[0])
    first = family.always_tried(family.candidates(DEEPSEEK, load_spaces({family.name: family})[family.name]))
    assert sum("mxmoe" in str(candidate) for candidate in first) >= 12
    assert offered(family, typed(expert="97"), kernelName1=["*mxmoe*"]) == []
    assert "no sort kernel for 97 experts" in str(
        findings(CASES / "08-no-sort-instance.csv", "--aiter", real[0], code=1)
    )


def test_check_finds_no_error_in_aiters_own_tables(any_aiter):
    tree = any_aiter[0]
    for path in shipped_paths(moe_table.MOE_TABLE, AiterTree(tree)):
        shutil.copy(path, MOE_TABLE)
        causes = [finding.cause for finding in check_table(Path(MOE_TABLE), AiterTree(tree))[0]]
        assert [
            cause for cause in causes if re.search(r"no kernel (flydsl|moe_ck|opus|_ZN)|cannot launch", cause)
        ] == []


@pytest.mark.parametrize(
    ("case", "code", "expected"),
    [
        ("07", 1, [(2, "error", "no kernel flydsl_moe1_no_such"), (2, "error", "no kernel flydsl_moe2_no_such")]),
        ("07", 1, [(3, "error", "blocks of 128 rows"), (3, "error", "blocks of 64 rows")]),
        ("08", 1, [(2, "error", "sort kernel for 97 experts")]),
        ("09", 0, [(2, "warning", "inter_dim is no multiple of 256")]),
        ("18", 0, [(2, "warning", "records an error of 67% in stage 1")]),
        ("19", 0, [(2, "warning", "expert parallelism, where aiter raises")]),
    ],
)
def test_check_judges_the_cases(case, code, expected):
    found = findings(next(CASES.glob(f"{case}-*")), code=code)
    for line, level, words in expected:
        assert any((line, level) == finding[:2] and words in finding[2] for finding in found), found


def test_check_judges_every_type(any_aiter):
    tree = any_aiter[0]
    blocks = offered(family_of(tree), typed(q_dtype_a="fp8", q_dtype_w="fp8", q_type="per_1x128"))
    whole = next(v for v in blocks if v.get("xbf16") == 0)["kernelName1"]
    pair = next(v for v in blocks if "ck2" in v["kernelName1"] and v["block_m"] == 32 and not v["ksplit"])
    names = f"{pair['kernelName1']},{pair['kernelName2']}"
    lines = [
        moe_row(1, types=FP8, names=names) + ",0",
        moe_row(2, types=FP8, names=f"{whole},Null").removesuffix(",0") + ",1,0",
        moe_row(4, types=FP8, names=f"{whole},Null").removesuffix(",0") + ",1,1",
        moe_row(8, types=FP8, names=f"{whole},{pair['kernelName2']}") + ",0",
        moe_row(16, types=FP8) + ",0",
        moe_row(32, types=FP8.replace("fn", "fnuz"), names=names) + ",0",
    ]
    found = findings(write("t.csv", f"{MOE_HEADER},xbf16", *lines), "--aiter", tree, code=1)
    expected = [
        "needs xbf16 = 0",
        "is a one-stage kernel",
        "no kernel flydsl_moe1",
        "no kernel flydsl_moe2",
        "never looks",
    ]
    assert [line for line, _, _ in found] == [4, 5, 6, 6, 7]
    assert all(words in cause for words, (_, _, cause) in zip(expected, found, strict=True))


def test_replay_allows_for_the_error_that_sound_block_fp8_kernels_record():
    def sweep(types, token):
        runs = (
            ("stage1", 9, "a", "0.8%"),
            ("stage2", 5, "b", "17.3%"),
            ("stage2", 1, "c", "99%"),
            ("stage2", 7, "d", "1%"),
        )
        return [f"{s},256,{token},7168,256,257,9,{types},32,0,{us},moe_ck2stages_{n},{e}" for s, us, n, e in runs]

    header = f"stage,cu_num,{MOE_KEY},block_m,ksplit,us,kernelName,err"
    cli("tune", "--replay", write("profile.csv", header, *sweep(FP8, 16), *sweep(FP4, 32)), "--exhaustive")
    winners = {row["q_type"][10:]: row["kernelName2"][-1] for row in rows(f"out/{MOE_TABLE}")}
    assert winners == {"per_1x128": "b", "per_1x32": "d"}


def test_replay_keeps_what_a_one_stage_kernel_needs():
    runs = (("asm_1stage", 5, "_ZN_flat", "1.0"), ("asm_1stage", 9, "_ZN_sorted", ""))
    lines = [f"{stage},256,16,7168,256,257,9,{FP4},16,0,{us},{name},1%,{flat}" for stage, us, name, flat in runs]
    header = f"stage,cu_num,{MOE_KEY},block_m,ksplit,us,kernelName,err,flat"
    cli("tune", "--replay", write("profile.csv", header, *lines), "--exhaustive")
    (row,) = rows(f"out/{MOE_TABLE}")
    assert [row[column] for column in ("kernelName1", "run_1stage", "xbf16", "flat")] == ["_ZN_flat", "1", "1", "1"]


def test_a_whole_implementation_is_offered_where_aiter_ships_it():
    tree, name = snapshot(standins.AITER_TREE), "impl__flydsl_gfx950__32_128"
    shipped = write(tree / f"aiter/configs/model_configs/new_{MOE_TABLE}", MOE_HEADER, moe_row(names=f"{name},"))
    family = family_of(tree)
    assert name in str(offered(family)) and name not in str(offered(family, DEEPSEEK.with_call(MASKED)))
    assert check_table(shipped, family.tree)[:2] == ([], 1)


def test_a_row_says_which_variables_lead_aiter_to_it():
    def note(token, **cells):
        needed = family_of(standins.AITER_TREE).needed_variables(typed(token=str(token), **cells))
        return " ".join(f"{name}={value}" for name, value in needed.items())

    assert "AITER_BF16_FP8_MOE_BOUND=0" in note(16, q_dtype_a="fp8")
    assert "GPTOSS_SWIGLU_MXFP4_BF16_BOUND=0" in note(16, act_type="Swiglu")
    assert note(512, act_type="Situv2", q_dtype_a="fp8") == "AITER_SITUV2_A8W4=1"
    assert note(16) == note(256, q_dtype_a="fp8") == note(256, act_type="Swiglu", q_dtype_a="bf16") == ""


def test_tiles_come_from_a_name_and_not_from_its_scale_block():
    first = tiles(Candidate.of("x", {"kernelName": "f4gemm_bf16_per1x32Fp4_BpreShuffle_256x512"}))[0]
    assert first[:2] == (256, 512)


def test_rows_that_aiter_cannot_tell_apart_are_not_both_deployed(any_aiter):
    tree = AiterTree(any_aiter[0])
    ours = [moe_row(types=FP4.replace("Silu", "Swiglu")), moe_row()]
    merged = merge_over_shipped([read_table(write("t.csv", MOE_HEADER, *ours), moe_table.MOE_TABLE)], tree).table
    kept = [
        row.key.shape.activation
        for row in merged.rows
        if row.key.shape.sizes == DEEPSEEK.sizes and "t.csv" in row.origin
    ]
    assert kept == (["Swiglu"] if tree.capabilities.moe.ignores_activation else ["Swiglu", "Silu"])
    assert [f for f in table_findings(merged, tree) if "ignore the activation" in f.cause] == []


def test_ck_names_come_from_the_built_module_where_there_is_one():
    tree = shutil.copytree(standins.AITER_TREE, Path("tree").resolve())
    names = [f"moe_ck2stages_gemm{stage}_64x32x32x128_of_another_build" for stage in (1, 2)]
    write(
        tree / "aiter/jit/module_moe_ck2stages_fp4x2_fp4x2_preshuffle_on_b16_silu_per_1x32_mulWeightStage2.so", *names
    )
    found = {values[f"kernelName{stage}"] for values in offered(family_of(tree)) for stage in (1, 2)}
    assert {name for name in found if name.startswith("moe_ck2stages")} == set(names)


def test_a_switch_in_the_environment_decides_a_models_key(monkeypatch):
    shape = typed(act_type="Swiglu")
    assert [key.q_dtype_a for key in settled(shape, CallOptions(), True, None)] == ["torch.bfloat16"]
    monkeypatch.setenv("GPTOSS_SWIGLU_MXFP4_BF16_BOUND", "0")
    assert [key.q_dtype_a for key in settled(shape, CallOptions(), True, None)] == [shape.q_dtype_a]
