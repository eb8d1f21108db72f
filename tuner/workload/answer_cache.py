"""Keeps the probe's answers in the user's cache directory, for as long as nothing that they rest on changes."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from tuner.aiter.jit import cache_directory
from tuner.aiter.tree import TRITON_CONFIGS
from tuner.core.merge import CONFIGS
from tuner.support.files import write_text
from tuner.workload.answers import Record, facts_of

_KEPT = 100
_RELEVANT = re.compile(
    r"(VLLM|SGLANG|SGL|ATOM|AITER|FLYDSL|GPTOSS|HF|HIP|ROCM|ROCR|CUDA|TORCH|TRITON|MORI)_.*|GPU_ARCHS|CU_NUM|PYTHONPATH"
)
_FLEETING = ("/proc/", "/sys/", "/dev/")


def key(environment: Mapping[str, str], question: object) -> str:
    variables = sorted(pair for pair in environment.items() if _RELEVANT.fullmatch(pair[0]))
    return hashlib.sha256(ascii((variables, question, os.uname().nodename)).encode()).hexdigest()[:32]


def _directory() -> Path:
    return cache_directory() / "answers"


def _stamps(paths: Iterable[str]) -> dict[str, list[int]]:
    stamps: dict[str, list[int]] = {}
    for path in paths:
        stamps[path] = []
        with suppress(OSError):
            status = os.stat(path)
            stamps[path] = [status.st_size, status.st_mtime_ns]
    return stamps


def load(key: str) -> list[Record] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((_directory() / key).read_bytes())
        return list(stored["records"]) if _stamps(stored["stamps"]) == stored["stamps"] else None
    return None


def store(key: str, records: list[Record], work: Path) -> None:
    """An answer rests on each file that the engine read, and on the folders in which a new file would be found."""
    facts = facts_of(records)
    configs = (Path(facts["aiter_root"], name) for name in (CONFIGS, TRITON_CONFIGS))
    folders = [folder for root in configs for folder, _, _ in os.walk(root)]
    read = [path for path in facts["read"] if not path.startswith((*_FLEETING, str(work)))]
    read += [str(Path(path).with_name("hf_quant_config.json")) for path in read if path.endswith("/config.json")]
    stored = {"stamps": _stamps([*read, *folders]), "records": [record for record in records if "read" not in record]}
    with suppress(OSError):  # a home that is read-only only makes the next answer slower
        write_text(_directory() / key, json.dumps(stored))
        for old in sorted(_directory().iterdir(), key=os.path.getmtime)[:-_KEPT]:
            old.unlink()
