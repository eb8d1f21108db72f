"""A directory remembers the model that it was last tuned for, so that `compare` needs no arguments."""

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from pydantic import PositiveInt

from tuner.core.layers import Quant
from tuner.support.errors import InputError
from tuner.support.files import read_text, write_text
from tuner.support.schema import read_json
from tuner.tables.directory import GUESS_FILE, WORKLOAD_FILE
from tuner.workload.models.config import Serving
from tuner.workload.models.engines import Engine
from tuner.workload.models.model import read_model
from tuner.workload.observation import write_observation
from tuner.workload.requests import Workload
from tuner.workload.sources import read_sources

FORMAT_VERSION = 1


@dataclass(frozen=True)
class _Flags:
    """These are the fields of `Serving` that the user gives."""

    tp: PositiveInt
    ep: PositiveInt
    max_tokens: PositiveInt | None
    call: tuple[tuple[str, str], ...]
    engine: Engine | None
    quant: Quant | None


@dataclass(frozen=True)
class _Guess:
    """The file also has all the fields of the model's config.json, and so can be read as one."""

    tuned_model: str
    tuned_flags: _Flags


def remember(directory: Path, workload: Workload) -> None:
    """Of an engine's answer and a config.json, the answer counts, as it does for the steps of the run."""
    if len(workload.observations) == 1:
        write_observation(directory, workload.observations[0])
        (directory / GUESS_FILE).unlink(missing_ok=True)
    elif workload.models:
        model = workload.models[0]
        guess = _Guess(model.name, _Flags(*(getattr(workload.serving, flag.name) for flag in fields(_Flags))))
        stored = {**json.loads(read_text(model.path)), "format": FORMAT_VERSION, **asdict(guess)}
        write_text(directory / GUESS_FILE, json.dumps(stored, indent=1) + "\n")


def remembered(directory: Path, given: Serving) -> Workload:
    """Returns the workload as `tune` had it, but for the flags that are `given` another value than their default."""
    if (path := directory / GUESS_FILE).is_file():
        guess = read_json(path, _Guess, FORMAT_VERSION, "name the model's config.json instead")
        changed = {name: value for name, value in vars(given).items() if value != getattr(Serving, name)}
        serving = Serving(**vars(guess.tuned_flags) | changed)
        return Workload(serving=serving, models=[replace(read_model(path, serving), name=guess.tuned_model)])
    if (path := directory / WORKLOAD_FILE).is_file():
        return read_sources([str(path)], given)
    raise InputError(f"{directory}: it was tuned from no launch command or model, so name the model or your benchmark")
