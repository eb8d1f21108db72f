import pytest

from support import write
from tuner.core.machine import Device, Machine
from tuner.kernels.grid import split_k
from tuner.ops.gemm.a4w4.table import A4w4Shape
from tuner.ops.registry import families_on
from tuner.search.spaces import load_spaces
from tuner.support.errors import InputError

FAMILIES = families_on(Machine(Device("sm90", 132)))


def test_a_users_space_replaces_only_what_it_lists_and_the_device_section_wins():
    path = write("triton_gemm.toml", "[parameters]", "BLOCK_M = 16", "SPLIT_K = [1]", "[sm90]", "SPLIT_K = [7]")
    space = load_spaces(FAMILIES, [path])["triton_gemm"]
    assert (space["BLOCK_M"], space["SPLIT_K"], space["FUSE_QUANT"]) == ([16], [7], [0, 1])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[parameters]\nBLOCK_M = [24]", "BLOCK_M cannot be 24"),
        ("[parameters]\nBLOCK_Q = [1]", "no parameter BLOCK_Q"),
        ("[parameters]\nBLOCK_M = []", "at least one"),
        ("BLOCK_M = [16]", r"under \[parameters\]"),
        ("[parameterss]\nBLOCK_M = [16]", "parameterss: unknown section"),
        ("[gfx95O]\nBLOCK_M = [16]", "gfx95O: unknown section"),
        ("[gfx950]\nBLOCK_M = [1.5]", "gfx950.BLOCK_M: it must list"),
        ("[parameters", "line 1"),
    ],
)
def test_a_bad_space_names_the_file_and_the_cause(text, words):
    with pytest.raises(InputError, match=f"triton_gemm.toml: .*{words}"):
        load_spaces(FAMILIES, [write("triton_gemm.toml", text)])


@pytest.mark.parametrize(("k", "splits"), [(7168, {1, 2, 3, 4, 7, 14}), (512, {1, 2}), (64, {1})])
def test_split_counts_are_searched_wherever_each_gets_work(k, splits):
    found = FAMILIES["triton_gemm"].candidates(A4w4Shape(16, 2112, k), load_spaces(FAMILIES)["triton_gemm"])
    values = [candidate.integers() for candidate in found]
    assert {v["SPLIT_K"] for v in values} == splits
    assert all(split_k(k, v["BLOCK_K"], v["SPLIT_K"])[0] == v["SPLIT_K"] for v in values)
