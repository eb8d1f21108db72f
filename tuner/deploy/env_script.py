"""The text of env.sh, which finds its directory and leaves the rest to deploy/guard.py."""

import os
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from tuner.support.errors import SetupError
from tuner.tables import manifest

GUARD = "deploy/guard.py"
PYTHON_VARIABLE = "AITER_TUNER_PYTHON"
_OURS = ("AITER_CONFIG_", "AITER_TUNER_DISPATCH=", "AITER_JIT_DIR=")
_PURPOSE = "Source this file before you start the server."
# There are no comments, and every line ends a command, so that the text survives pasting and any eval.
# bash and zsh name the file that they are reading. sh does not, but has it open.
_SCRIPT = """\
: {purpose};
: It sets {settings}, once {guard} has found that they fit this shell.;
_aiter_dir={directory};
read -r _aiter_pid _aiter_file < /proc/self/stat || _aiter_pid=self;
for _aiter_file in /proc/"$_aiter_pid"/fd/* "${{BASH_SOURCE:-$0}}"; do
    _aiter_file=$(readlink -f -- "$_aiter_file" 2>/dev/null) || continue;
    case $_aiter_file in */env.sh)
        if [ -f "${{_aiter_file%/*}}/{landmark}" ] || [ -d "${{_aiter_file%/*}}/deploy" ]; then
            _aiter_dir=${{_aiter_file%/*}}; fi;; esac; done;
_aiter_python=${{{variable}:-$(command -v python3 || printf %s {python})}};
if [ ! -f "$_aiter_dir/{guard}" ]; then _aiter_code=false;
    printf '%s\\n' "env.sh: there is no $_aiter_dir/{guard}, so nothing is set; run aiter-tuner deploy" >&2;
else _aiter_code=$(PYTHONSAFEPATH= "$_aiter_python" -B "$_aiter_dir/{guard}") || _aiter_code=false; fi;
eval "unset _aiter_dir _aiter_pid _aiter_file _aiter_python _aiter_code; $_aiter_code"
"""


def env_script(directory: Path, files: Mapping[str, str]) -> str:
    """Returns a script that follows its directory when that is moved, and else goes by where it was made."""
    return _SCRIPT.format(
        purpose=_PURPOSE,
        directory=shlex.quote(str(directory)),
        settings=" and ".join(f"{variable}={name}" for variable, name in files.items()) or "nothing",
        landmark=Path(next(iter(files.values()), manifest.FILE_NAME)).name,
        guard=GUARD,
        variable=PYTHON_VARIABLE,
        python=shlex.quote(sys.executable),
    )


def is_env_script(path: Path) -> bool:
    """Tells whether a release of ours wrote the file."""
    return path.is_file() and _PURPOSE.encode() in path.read_bytes()[:100]


def sourced(script: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that the script sets or changes, in a shell that has this process's Python and packages."""
    given = {**environment, PYTHON_VARIABLE: sys.executable, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = ["bash", "-c", 'env -0 && printf "\\0" && source "$0" >&2 && env -0', str(script.resolve())]
    done = subprocess.run(command, env=given, capture_output=True, check=False)
    if done.returncode:
        raise SetupError(f"{script} cannot be sourced: {os.fsdecode(done.stderr).strip().removeprefix('env.sh: ')}")
    before, after = (set(listed.split("\0")) for listed in os.fsdecode(done.stdout).split("\0\0"))
    pairs = (pair.partition("=") for pair in after if pair not in before or pair.startswith(_OURS))
    return {name: value for name, _, value in sorted(pairs) if name not in ("", "PYTHONPATH")}
