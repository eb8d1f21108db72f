import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings

import standins
from standins import forking, real_aiter
from standins.scripted import ScriptedRunner
from tuner.aiter.tree import AiterTree

pytest.register_assert_rewrite("conformance")
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

SOURCES = [Path(path).resolve() for path in os.environ.get("AITER_SRC", "").split(os.pathsep) if path]
if not SOURCES and (installed := AiterTree.installed()):
    SOURCES = [installed.root]
REAL = [pytest.param(path, id=path.name) for path in SOURCES] or [
    pytest.param(None, id="real", marks=pytest.mark.skip(reason="no aiter is installed, and AITER_SRC names none"))
]
collect_ignore = [] if os.environ.get("ENGINES_PYTHON") else ["engines"]  # see `make test-engines`


def pytest_collection_modifyitems(items):
    """The tests that use Ray in this process come last, since no process can be forked after them."""
    items.sort(key=lambda item: any(mark.args[0].startswith("ray") for mark in item.iter_markers("xdist_group")))


@pytest.fixture(scope="session", autouse=True)
def _quick_processes():
    if not torch.cuda.is_available():  # a GPU's context does not survive a fork
        forking.install()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    clean = {name: value for name, value in os.environ.items() if not name.startswith("AITER_")}
    with patch.dict(os.environ, {**clean, "XDG_CACHE_HOME": str(tmp_path / "cache")}, clear=True):
        yield


@pytest.fixture(scope="session")
def _prepared(tmp_path_factory):
    known = {}

    def prepare(source):
        if source not in known:
            tree, variables = real_aiter.prepare(source, tmp_path_factory.mktemp("aiter"))
            known[source] = tree, standins.environment("real_aiter", tree, **variables)
        return known[source]

    return prepare


@pytest.fixture(params=REAL)
def real(request, _prepared):
    """A tree of AITER_SRC or else the installed one, and an environment in which it runs on a pretended gfx950."""
    return _prepared(request.param)


@pytest.fixture(params=[pytest.param("standin", id="standin"), *REAL])
def any_aiter(request, _prepared):
    """The same, and also the stand-in tree."""
    if request.param == "standin":
        return standins.AITER_TREE, standins.environment("gfx950", standins.AITER_TREE)
    return _prepared(request.param)


@pytest.fixture
def use(monkeypatch):
    """Makes the commands run on a scripted runner, and `regen --check` look at its machine."""

    def use(*args, **options):
        runner = ScriptedRunner(*args, **options)
        for module in ("cli.tune", "cli.jobs", "service.regen", "service.serve"):
            monkeypatch.setattr(f"tuner.{module}.open_runner", lambda *args, **options: nullcontext(runner))
        monkeypatch.setattr("tuner.service.regen.may_have_gpu", lambda: True)
        return runner

    return use
