"""Help, progress and notes, as people read them."""

import re

import pytest

from support import ASM, GEMM_HEADER, cli, fresh, gemm_row, recording, run, write
from tuner.cli import COMMANDS
from tuner.core.candidate import Candidate
from tuner.ops.tiles import short_name


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_none_of_pythons_types_or_ranges(name):
    text = cli(name, "--help").stdout
    assert f"Examples:\n  aiter-tuner {name}" in text and not re.search(r"<(list|str|path|int)|x[<>]=|\[\]", text)
    flags = re.findall(r" (--[\w-]+)", text.partition("Examples:")[2])
    assert all(flag in text.partition("Examples:")[0] for flag in flags)


def test_help_gives_the_defaults():
    assert "[default: 120.0]" in " ".join(cli("tune", "--help").stdout.split())


def test_piped_progress_names_the_shape_and_the_time_left():
    said = cli("tune", "--replay", recording("r.csv"), "--trials", 4).stderr
    assert re.search(r"^searching 6/12, \d+x\d+x1024, about \d+ s left$", said, re.MULTILINE)


def test_notes_that_differ_only_in_their_subject_are_folded():
    shapes = write("a4w4/s.csv", "M,N,K", "4,64,256", *(f"{m},64,100" for m in range(1, 21)))
    (line,) = cli("shapes", shapes, code=1).stderr.splitlines()
    assert line.startswith("skipped: a4w4/s.csv:3: 1x64x100: K = 100") and line.endswith("(and 19 more like it)")


@pytest.mark.parametrize(
    ("full", "short"),
    [
        (f"aiter_asm/kernelName={ASM('256x256')}/splitK=2", "aiter_asm 256x256 split 4"),
        ("triton_gemm/BLOCK_K=256/BLOCK_M=16/BLOCK_N=64/SPLIT_K=1/num_warps=4", "triton_gemm 16x64x256"),
        (
            "aiter_moe/block_m=32/kernelName1=fly_t32x64x256_w2/kernelName2=fly_t32x128x256",
            "aiter_moe 32x64x256 + 32x128x256",
        ),
        ("aiter_asm", "aiter_asm default"),
    ],
)
def test_a_winner_has_a_short_name(full, short):
    assert short_name(Candidate.parse(full)) == short


def test_a_terminal_that_has_only_ascii_gets_no_traceback():
    table = write("µ.csv", GEMM_HEADER, gemm_row())
    assert "\\xb5.csv:2" in run("coverage", table, "32x4096x512", env=fresh() | {"PYTHONIOENCODING": "ascii"}).stdout


def test_tunes_help_groups_its_flags_with_those_of_a_first_run_on_top():
    groups = dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", cli("tune", "--help").stdout, re.MULTILINE))
    flags = {title: re.findall(r"^  (?:-\w+, )?(--[\w-]+)", text, re.MULTILINE) for title, text in groups.items()}
    assert list(flags)[1] == "For a first run" and flags["For a first run"][:2] == ["--out", "--time-budget"]
    assert max(map(len, flags.values())) < 10 and sum(map(len, flags.values())) > 40
