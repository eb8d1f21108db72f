"""What our kernels compile to on AMD GPUs, and the candidates that they have there. No GPU is needed."""

import os
import textwrap

import pytest

from conftest import SOURCES
from support import ROOT, python, write
from tuner.core.machine import Device, Machine
from tuner.kernels.launch import Hints
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.moe.shape import MoeShape
from tuner.ops.registry import families_on
from tuner.ops.triton_limits import LDS_BYTES
from tuner.search.spaces import load_spaces

SHAPES = {"triton_gemm": A4w4Shape(32, 2112, 7168), "triton_moe": MoeShape(32, 1024, 256, 9, 3)}


def our_families(gfx):
    families = families_on(Machine(Device(gfx, 256, warp_size=64)))
    return {name: families[name] for name in SHAPES}


def compiling(source, *paths):
    """Runs a script that has the benchmark's names, with these paths to import from."""
    paths = [str(path) for path in (ROOT / "benchmarks", *paths)]
    start = f"import sys\nsys.path[:0] = {paths!r}\nfrom gfx950 import *\n"
    return python(start + textwrap.dedent(source), {**os.environ, "FRESH_PYTHON": "1"})


@pytest.mark.skipif(not SOURCES, reason="AITER_SRC names no aiter source tree")
def test_our_main_loop_is_at_most_a_quarter_longer_than_aiters():
    loops = compiling("print(json.dumps([(a.loop, b.loop) for _, a, b in main_loops()]))", SOURCES[-1])
    assert loops and all(0 < ours <= 1.25 * theirs for ours, theirs in loops), loops


@pytest.mark.parametrize(("index", "gfx"), [(0, "gfx950"), (1, "gfx942")])
def test_the_defaults_fit_and_move_no_single_bytes_through_lds(index, gfx):
    worst = compiling(
        f"""
        shapes = [A4w4Shape(4, 4096, 7168), A4w4Shape(32, 4096, 512), A4w4Shape(2048, 4096, 2880)]
        shapes += [MoeShape(16, 2880, 2880, 9, 3), MoeShape(512, 7168, 384, 33, 9)]
        print(json.dumps({{name: f._asdict() for name, f in worst_of_defaults(DEVICES[{index}], shapes).items()}}))
        """
    )
    assert [name for name, found in worst.items() if found["loop"]] == ["_gemm", "gate_up", "down"]
    for name, found in worst.items():
        assert (found["byte_wide"], found["spilled"]) == (0, 0) and found["lds"] <= LDS_BYTES[gfx], (name, found)


def test_each_hint_changes_the_compiled_code():
    found = compiling(
        """
        import re
        compiled, family = compile_only(DEVICES[0]), families_on(Machine(DEVICES[0]))["triton_gemm"]
        shape, found = A4w4Shape(64, 4096, 512), []
        for hint in ({}, {"matrix_instr_nonkdim": 32}, {"waves_per_eu": 8}, {"cache_modifier": ".cg"}, {"NUM_XCDS": 1}):
            family.bind(shape, Candidate.of(family.name, family.default(shape).values() | hint))(*blank_args(shape))
            code = re.findall(r"\\n\\t[a-z].*", compiled[-1].asm["amdgcn"])
            found.append((hash(tuple(code)), figures(compiled[-1]).byte_wide))
        print(json.dumps(found))
        """
    )
    assert len({code for code, _ in found}) == 5
    assert found[1][1] > 0  # the scales are shuffled for 16 rows, so this shows that single bytes are counted


def test_a_candidate_that_spills_or_outgrows_lds_is_dropped_when_it_is_compiled():
    fitting, spilling, large = compiling(
        """
        from tuner.ops.gemm.a4w4.triton_family import TritonGemm
        from tuner.runners.compiler import Compiler
        machine, shape, compiler = Machine(DEVICES[0]), A4w4Shape(1024, 4096, 2048), Compiler([TritonGemm])
        default = TritonGemm(machine).default(shape).values() | {"BLOCK_M": 128}
        changes = ({}, {"waves_per_eu": 8}, {"BLOCK_M": 256, "BLOCK_K": 512, "num_stages": 4})
        candidates = [Candidate.of("triton_gemm", default | change) for change in changes]
        print(json.dumps([str(compiler.compile(machine, shape, candidate)) for candidate in candidates]))
        """
    )
    assert float(fitting) > 0
    assert spilling.startswith("out_of_resources (_gemm spills")
    assert large.startswith("out_of_resources (_gemm needs") and "LDS" in large


@pytest.mark.parametrize("name", SHAPES)
def test_hints_are_searched_on_gfx950_alone_and_the_default_is_a_candidate(name):
    for gfx, expected in (("gfx950", 2), ("gfx942", 0), ("sm90", 0), ("cpu", 0)):
        families = our_families(gfx)
        found = families[name].candidates(SHAPES[name], load_spaces(families)[name])
        for hint in Hints._fields:
            assert len({candidate.values().get(hint) for candidate in found} - {None}) == expected
        assert gfx == "cpu" or families[name].default(SHAPES[name]) in found


def test_a_users_space_that_leaves_no_room_for_hints_gets_one_value_of_each(caplog):
    path = write("triton_gemm.toml", "[parameters]", f"SPLIT_K = {list(range(1, 65))}", "NUM_XCDS = [1, 8]")
    space = load_spaces(our_families("gfx950"), [path])["triton_gemm"]
    assert [space[hint] for hint in Hints._fields] == [[16], [2], ["none"], [1, 8]]
    assert len(space["SPLIT_K"]) == 64 and "only the first value is tried of matrix_instr_nonkdim" in caplog.text
