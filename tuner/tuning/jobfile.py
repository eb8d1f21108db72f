"""Job files: a run's options in TOML, for `regen` and `serve`."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

import tomli

from tuner.errors import InputError
from tuner.files import read_text
from tuner.settings import Routing, Settings
from tuner.shapes.models import Serving
from tuner.tuning.job import Job, Sampler, parse_duration

FORMAT_VERSION = 1
_LISTS = ("sources", "families", "spaces", "follow")
_TEXTS = ("out", "device", "sampler", "routing", "replay", "ray")
_COUNTS = ("format", "trials", "tp", "ep", "max_tokens", "gpus")
_KEYS = (*_LISTS, *_TEXTS, *_COUNTS, "seed", "time_budget", "timeout", "poll", "aiter_triton")

Choice = TypeVar("Choice", bound=Enum)


@dataclass(frozen=True)
class JobFile:
    job: Job
    device: str | None  # the gfx that it is meant for
    follow: tuple[str, ...]  # patterns of log files
    poll_s: float

    def on(self, gfx: str) -> Job:
        return replace(self.job, out=Path(str(self.job.out).replace("{gfx}", gfx)))


def read_job_file(path: Path) -> JobFile:
    """Paths in it are relative to the file."""
    text = read_text(path)
    try:
        given = {key: _checked(key, value) for key, value in tomli.loads(text).items()}
        if given.get("format", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(f"format {given['format']} is from a newer aiter-tuner; upgrade")
        if "out" not in given:
            raise ValueError('it needs out = "DIRECTORY"')
        return _job_file(given, path.parent)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _checked(key: str, value: Any) -> Any:
    if key not in _KEYS:
        close = get_close_matches(key.lower(), _KEYS, 1)
        raise ValueError(f"unknown key {key}; " + (f"did you mean {close[0]}?" if close else f"use {', '.join(_KEYS)}"))
    if key in _LISTS:
        value = [value] if isinstance(value, str) else value
        kind, is_right = "a list of texts", isinstance(value, list) and all(isinstance(v, str) for v in value)
    elif key in _TEXTS:
        kind, is_right = "text", isinstance(value, str) and bool(value)
    elif key in (*_COUNTS, "seed"):
        kind, is_right = "a positive whole number", type(value) is int and value >= (key != "seed")
    elif key == "aiter_triton":
        kind, is_right = "true or false", isinstance(value, bool)
    else:
        return parse_duration(str(value))
    if not is_right:
        raise ValueError(f"{key} must be {kind}, not {value!r}")
    return value


def _job_file(given: dict[str, Any], base: Path) -> JobFile:
    def is_path(source: str) -> bool:
        return (base / source).exists() or "/" in source or bool(Path(source).suffix)

    settings = Settings(
        seed=given.get("seed", Settings.seed),
        routing=_choice(Routing, given, "routing", Settings.routing),
        timeout_s=given.get("timeout", Settings.timeout_s),
    )
    job = Job(
        out=base / given["out"],
        sources=tuple(str(base / source) if is_path(source) else source for source in given.get("sources", ())),
        serving=Serving(**{key: given[key] for key in ("tp", "ep", "max_tokens") if key in given}),
        families=tuple(given.get("families", ())),
        aiter_triton=given.get("aiter_triton", False),
        spaces=tuple(base / space for space in given.get("spaces", ())),
        trials=given.get("trials"),
        time_budget_s=given.get("time_budget"),
        sampler=_choice(Sampler, given, "sampler", Job.sampler),
        settings=settings,
        gpus=given.get("gpus"),
        ray=given.get("ray"),
        replay=base / given["replay"] if "replay" in given else None,
    )
    follow = tuple(str(base / pattern) for pattern in given.get("follow", ()))
    return JobFile(job, given.get("device", "").lower() or None, follow, given.get("poll", 10.0))


def _choice(kind: type[Choice], given: dict[str, Any], key: str, default: Choice) -> Choice:
    choices = {member.value: member for member in kind}
    if (word := given.get(key, default.value).lower()) not in choices:
        raise ValueError(f"{key} must be one of {', '.join(choices)}, not {word!r}")
    return choices[word]
