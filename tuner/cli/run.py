"""`run`. It stands before every start of a server, so it imports none of what the other commands share."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tuner.aiter.tree import AiterTree
from tuner.deploy.delivery import delivered
from tuner.deploy.server import own_variables
from tuner.report.delivery import delivery_line
from tuner.support.errors import InputError, SetupError
from tuner.support.handover import become
from tuner.workload.launch import Launch

Cache = Annotated[
    Path | None, Option(metavar="DIR", help="Where to keep the overlay. Default: aiter-tuner in your cache directory.")
]
_PACKAGES = ("aiter", "sglang", "vllm", "torch", "triton", "flydsl")  # that an overlay depends on
_WHERE = """
import importlib.util, json, sys
sys.path[:] = [entry for entry in sys.path if entry or {is_module}]  # only python -m looks in the working directory
specs = filter(None, map(importlib.util.find_spec, sys.argv[1:]))
print("\\n" + json.dumps([path for spec in specs for path in spec.submodule_search_locations or ()]))
"""


def run(
    directory: Annotated[Path, Argument(metavar="DIR", help="The --out of a tuning run. It is only read.")],
    command: Annotated[list[str] | None, Argument(metavar="-- COMMAND...", help="What starts your server.")] = None,
    aiter: Annotated[
        Path | None, Option(metavar="DIR", help="The aiter tree that the command uses, if not the installed one.")
    ] = None,
    cache: Cache = None,
    strict: Annotated[bool, Option("--strict", help="Exit 1, and start nothing, if any row is left out.")] = False,
) -> None:
    """Start a server with the tables. A row that is stale or for another GPU is left out."""
    launch, program = adopt(command or [])
    own = own_variables(directory, os.environ)
    with delivered(directory, AiterTree.at(aiter), own, cache) as (delivery, held):
        if strict and (delivery.left_out or (delivery.is_for_amd and not delivery.gpu)):
            raise SetupError(f"{delivery_line(delivery)}. Under --strict, the command is not started")
        print(f"aiter-tuner: {delivery_line(delivery)}", file=sys.stderr, flush=True)
        become(program, launch.words, delivery.over(own), held)


def adopt(words: list[str]) -> tuple[Launch, str]:
    """Gives this process the command's variables and packages, and returns the command with its program's path."""
    if not words:
        raise InputError("name the command that starts your server, after --")
    is_plain_env = words[0] == "env" and next((word for word in words[1:] if "=" not in word), "-").startswith("-")
    launch = Launch({}, tuple(words), Path.cwd()) if is_plain_env else Launch.of(words)
    program, python = launch.program(), sys.executable
    with suppress(InputError):  # a script of the user's does not say
        python = program if Path(program).name.startswith("python") else launch.engine_call().python
    os.environ.update(launch.variables)
    is_module = python == program and "-m" in launch.words
    if is_module or Path(python).parent != Path(sys.executable).parent or "PYTHONPATH" in launch.variables:
        asking = [python, "-c", _WHERE.format(is_module=is_module), *_PACKAGES]
        found = subprocess.run(asking, stdin=subprocess.DEVNULL, capture_output=True)
        if found.returncode:
            raise SetupError(f"{python} does not say where its packages are: {os.fsdecode(found.stderr).strip()}")
        sys.path[:0] = dict.fromkeys(str(Path(path).parent) for path in json.loads(found.stdout.splitlines()[-1]))
    return launch, program
