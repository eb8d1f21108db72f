"""The manual: its commands run as they are written, and its links lead somewhere."""

import os
import re
import shlex
from pathlib import Path

import pytest
import typer

from support import ROOT, cli, run, write
from tuner.cli import app

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def commands_in(text):
    """The words after `aiter-tuner`, for each such line of a code block."""
    lines = (line for _, block in BLOCK.findall(text) for line in block.replace("\\\n", " ").splitlines())
    found = (re.fullmatch(r"(?:\$ )?aiter-tuner (.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_commands_and_flags_exist(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists() and (not anchor or anchor in anchors_of(linked)), f"{target}#{anchor}"
    for name, *words in commands_in(page.read_text()):
        parameters = typer.main.get_command(app).get_command(None, name).params
        own = words[: words.index("--")] if "--" in words else words
        flags = {word.partition("=")[0] for word in own if word.startswith("-")}
        assert flags <= {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}, name


def test_the_readmes_commands_that_need_no_gpu_run():
    for name in ("benchmarks", "configs"):
        Path(name).symlink_to(ROOT / name)
    section = (ROOT / "README.md").read_text().partition("## Try it without a GPU")[2].partition("\n## ")[0]
    searched, checked = (cli(*words).stdout for words in commands_in(section))
    assert "16x2112x7168" in searched and Path("replayed/a4w4_blockscale_tuned_gemm.csv").is_file()
    assert " 0 errors" in checked


def test_the_walkthrough_runs_as_it_is_written():
    text, said = (ROOT / "docs/walkthrough.md").read_text(), {}
    for name, content in re.findall(r"this as\s+`(.+?)`:\n\n```\w+\n(.*?)\n```", text, re.DOTALL):
        write(name, content)
    on_the_cpu = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    for name, *words in commands_in(text):
        said[name] = run(name, *words, env=on_the_cpu, code=int(name == "coverage")).stdout
    assert said["tune"].count(" yes ") == 3 and "saved ms" in said["compare"]
    assert Path("tuned/report.html").is_file() and "a4w4_blockscale_tuned_gemm.csv" in said["run"]
    assert "1 missed" in said["coverage"]
