"""What earlier releases stored. The samples were written by those releases."""

import json
import shutil
from dataclasses import asdict, make_dataclass, replace
from pathlib import Path

import pytest

from standins.soak import stored
from support import GEMM_TABLE, ROOT, cli, contents, write
from tuner.core.machine import Device, Machine
from tuner.ops.registry import families_on, stored_shape
from tuner.service.status import read_status
from tuner.tables.comparison import Comparison, read_comparison
from tuner.tables.directory import Tuned
from tuner.tables.manifest import RunSettings
from tuner.tuning import study_names
from tuner.tuning.job import Job
from tuner.tuning.scope import Scope

SAMPLE = ROOT / "tests/samples/format1"


def test_what_format_1_stored_opens_whole_and_resumes():
    shutil.copytree(SAMPLE, "sample")
    before, table = stored(Path("sample/out")), Path("sample/out", GEMM_TABLE).read_bytes()
    tuned = Tuned.read(Path("sample/out"))
    assert len(before) == 4 and len(tuned.manifest.entries) == len(tuned.routes) == 1
    cli("regen", "sample/job.toml", "--check")
    cli("tune", "--replay", "sample/recording.csv", "--trials", 4, "--out", "sample/out")
    assert stored(Path("sample/out")) == before and Path("sample/out", GEMM_TABLE).read_bytes() == table


@pytest.mark.parametrize("name", ["state/format", "manifest.json"])
def test_a_newer_format_is_refused(name):
    shutil.copytree(SAMPLE, "sample")
    write(f"sample/out/{name}", json.dumps({"format": 2}) if "json" in name else 2)
    said = cli("tune", "--replay", "sample/recording.csv", "--out", "sample/out", code=2).stderr
    assert "from a newer aiter-tuner" in said


def test_a_directory_with_gemm_and_moe_shapes_resumes_without_changing_a_byte():
    shutil.copytree(SAMPLE / "both", "sample")
    before = contents("sample")
    assert len(stored(Path("sample/out"))) == 6
    cli("tune", "--replay", "sample/recording.csv", "--trials", 3, "--out", "sample/out")
    assert before.items() <= contents("sample").items()


def names_today(manifest, run):
    """What this release calls the studies of that run, on the machine that made it."""
    device = run.device
    machine = Machine(Device(device.gfx, device.cu_num, device.name, "cpu"), run.versions)
    scope = Scope(Job(Path()), machine, families_on(machine))
    return {study_names.study_name(key.shape, run, scope.conditions(key.shape)) for key in manifest.entries}


@pytest.mark.parametrize(("sample", "count"), [("live", 2), ("compared", 3)])
def test_the_studies_of_a_live_run_keep_their_names_through_a_new_version_and_a_new_setting(monkeypatch, sample, count):
    manifest = Tuned.read(SAMPLE / sample).manifest
    journal = map(json.loads, (SAMPLE / sample / "state/journal.log").read_text().splitlines())
    names = {line["study_name"] for line in journal if "study_name" in line}
    assert len(names) == count and names_today(manifest, manifest.run) == names

    later = make_dataclass("Later", [("added", int, 0)], bases=(RunSettings,), frozen=True)
    monkeypatch.setattr(study_names, "RunSettings", later)
    settings, versions = later(**asdict(manifest.run.settings)), manifest.run.versions | {"aiter-tuner": "9.0"}
    run = replace(manifest.run, settings=settings, versions=versions)
    assert names_today(manifest, run) == names
    assert names_today(manifest, replace(run, settings=replace(settings, added=1))).isdisjoint(names)


@pytest.mark.parametrize(
    "directory", [SAMPLE / "live", SAMPLE / "compared", ROOT / "configs/tuned/sm90"], ids=lambda path: path.name
)
def test_a_stored_manifest_is_read_whole_and_its_rows_are_not_stale(directory):
    manifest = Tuned.read(directory).manifest
    assert manifest.render() == (directory / "manifest.json").read_text()
    machine = Machine(Device(**asdict(manifest.run.device)), manifest.run.versions)
    scope = Scope(Job(Path()), machine, families_on(machine))
    assert all(entry.conditions == scope.conditions(key.shape) for key, entry in manifest.entries.items())


def test_a_stored_status_opens():
    status = read_status(SAMPLE)
    assert [str(stored_shape(cells)) for cells in status.pending] == ["16x64x256", "4x256x64x4x2", "32x64x256"]
    assert [start for start, _ in status.positions.values()] == [119]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"us": 2.0', '"us": "fast"', "shapes.0.us: input should be a valid number, not 'fast'"),
        ('"M": "16"', '"M": "many"', "shapes.0: M must be"),
        ('"seed": 0', '"seed": []', "settings.seed"),
        ('"winner"', '"winer"', "it needs shapes.0.winner"),
        ("{", "[", "not JSON"),
    ],
)
def test_a_damaged_manifest_is_named_with_its_key(old, new, words):
    path = shutil.copytree(SAMPLE / "out", Path("out")) / "manifest.json"
    path.write_text(path.read_text().replace(old, new, 1))
    assert f"out/manifest.json: {words}" in cli("report", "out", code=2).stderr


def test_a_damaged_status_is_named_with_its_key():
    write("served/status.json", (SAMPLE / "status.json").read_text().replace("119", '"far"'))
    write("job.toml", 'follow = "s.log"', 'out = "served"', f'replay = "{SAMPLE}/recording.csv"')
    assert "served/status.json: positions." in cli("serve", "job.toml", "--once", code=2).stderr


def test_a_stored_comparison_opens_whole():
    comparison = read_comparison(SAMPLE / "compared", Comparison)
    stored = asdict(comparison, dict_factory=lambda pairs: dict(pair for pair in pairs if pair != ("kernels", None)))
    assert {"format": 1, **json.loads(json.dumps(stored))} == json.loads((SAMPLE / "compared/model.json").read_text())
    assert [step.batch for step in comparison.steps] == [1]
