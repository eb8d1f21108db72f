"""A server's launch command, taken apart into its variables, its Python, its engine and the engine's arguments."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.support.errors import InputError

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_CONTAINERS = ("docker", "podman", "nerdctl", "apptainer", "singularity", "enroot", "kubectl")
# The words that must follow each entry module.
_MODULES = {
    "vllm.entrypoints.cli.main": ["serve"],
    "vllm.entrypoints.openai.api_server": [],
    "vllm.entrypoints.launchers.api_server.entry": [],
    "sglang.cli.main": ["serve"],
    "sglang.launch_server": [],
    "atom.entrypoints.openai_server": [],
    "atom.entrypoints.openai.api_server": [],
}
_FORMS = "vllm serve, sglang serve, or python -m the entry module of vLLM, SGLang or ATOM"


@dataclass(frozen=True)
class EngineCall:
    python: str
    engine: str
    argv: tuple[str, ...]


@dataclass(frozen=True)
class Launch:
    variables: Mapping[str, str]
    words: tuple[str, ...]  # from the program on
    directory: Path  # in which it is run

    @classmethod
    def of(cls, words: Sequence[str], directory: Path = Path()) -> "Launch":
        """Takes the words as a shell hands them over, or one text that holds them all."""
        if len(words) == 1 and not (directory / words[0][:255]).is_file():
            try:
                words = shlex.split(words[0].replace("\\\n", " ").replace("\\\r\n", " "))
            except ValueError as error:
                raise InputError(f"the launch command cannot be read: {str(error).lower()}; check its quotes") from None
        words, variables = list(words), dict[str, str]()
        while words and (words[0] in ("env", "exec") or _ASSIGNMENT.fullmatch(words[0])):
            name, is_assignment, value = words.pop(0).partition("=")
            variables |= {name: value} if is_assignment else {}
        if not words:
            raise InputError(f"there is no launch command after --; give {_FORMS}")
        if {Path(word).name for word in words[:2]} & set(_CONTAINERS):
            raise InputError(
                "this command starts a container. Install aiter-tuner in that image and run it there, with the "
                "server's own command after --"
            )
        return cls(variables, tuple(words), directory.resolve())

    def program(self, name: str = "") -> str:
        """Returns the path that the shell would run."""
        name = name or self.words[0]
        wanted = str(self.directory / os.path.expanduser(name)) if "/" in name else name
        if not (path := shutil.which(wanted, path=self.variables.get("PATH"))):
            raise InputError(
                f"{name}: no such program. Run aiter-tuner where the server is installed, or give its path"
            )
        return path

    def engine_call(self) -> EngineCall:
        name, rest = Path(self.words[0]).name, list(self.words[1:])
        if name in ("vllm", "sglang") and rest[:1] == ["serve"]:
            return EngineCall(self._python_of(Path(self.program())), name, tuple(rest[1:]))
        if _PYTHON.fullmatch(name) and "-m" in rest[:-1]:
            module, *argv = rest[rest.index("-m") + 1 :]
            if module in _MODULES and argv[: len(_MODULES[module])] == _MODULES[module]:
                return EngineCall(self.program(), module.partition(".")[0], tuple(argv[len(_MODULES[module]) :]))
        raise InputError(
            f"{shlex.join(self.words[:3])}: not a launch command that we know. Give {_FORMS}. "
            "With --live, any command or script that starts vLLM or SGLang will do"
        )

    def _python_of(self, script: Path) -> str:
        """pip names it in the first line, or in the second where its path is long."""
        with script.open("rb") as file:
            words = re.findall(r"""[^\s'"!]+""", os.fsdecode(file.readline(4096) + file.readline(4096)))
        if not (python := next((word for word in words if _PYTHON.fullmatch(Path(word).name)), None)):
            raise InputError(f"{script}: it does not name its Python, so write the command as PYTHON -m MODULE")
        return (
            self.program(python) if Path(python).is_absolute() or "/" not in python else str(script.with_name("python"))
        )
