"""Validates files with pydantic, and says in our own words what is wrong and where."""

import json
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import tomli
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from tuner.support.errors import InputError
from tuner.support.files import read_text

Model = TypeVar("Model", bound=BaseModel)
Stored = TypeVar("Stored")


def read_toml(path: Path, model: type[Model]) -> Model:
    """Reads a file that people type. A field's description says what its value must be."""
    text = read_text(path)
    try:
        values = tomli.loads(text)
    except (ValueError, RecursionError) as error:  # bad syntax, or a number with thousands of digits
        raise InputError(f"{path}: {error}") from None
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] == "missing")  # a typo explains a gap
        fields = {name: field.description for name, field in model.model_fields.items()}
        raise InputError(f"{path}: {_described(problems[0], fields)}") from None


def read_json(path: Path, kind: type[Stored], version: int, remedy: str) -> Stored:
    """Reads a file that we stored, in this version of its format."""
    text = read_text(path)
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not JSON ({error}); {remedy}") from None
    found = stored.get("format") if isinstance(stored, dict) else None
    if isinstance(found, int) and found > version:
        raise InputError(f"{path}: format {found} is from a newer aiter-tuner; upgrade")
    if found != version:
        raise InputError(f"{path}: not a file of aiter-tuner, which has format = {version}; {remedy}")
    try:
        return TypeAdapter(kind).validate_json(text, strict=True)
    except ValidationError as error:
        raise InputError(f"{path}: {_described(error.errors()[0], {})}; {remedy}") from None


def _described(problem: ErrorDetails, fields: dict[str, Any]) -> str:
    place = [str(part) for part in problem["loc"] if part != "[key]"]
    key, value = ".".join(place), repr(problem["input"])[:60]
    if problem["type"] == "extra_forbidden":
        close = get_close_matches(key.lower(), fields, 1)
        return f"unknown key {key}; " + (f"did you mean {close[0]}?" if close else f"use {', '.join(fields)}")
    if problem["type"] == "missing":
        return f"it needs {key}"
    if problem["type"] == "value_error":
        return ": ".join(filter(None, (key, str(problem["ctx"]["error"]))))
    if place and fields.get(place[0]):
        return f"{place[0]} must be {fields[place[0]]}, not {value}"
    return f"{key}: {problem['msg'].lower()}, not {value}"
