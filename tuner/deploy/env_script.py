"""The text of env.sh."""

import shlex
from collections.abc import Mapping
from pathlib import Path

_PURPOSE = "Source this file before you start the server."


def env_script(directory: Path, files: Mapping[str, str]) -> str:
    """Exports each variable as the path of its file, which is named within `directory`, if that file exists.

    Where the shell says which file it is reading, and that is an env.sh beside these tables, the directory may have
    moved. There are no comments, and every line ends a command, so that the text survives pasting and any eval.
    """
    first = next(iter(files.values()))
    beside = " || ".join(f'[ -f "$_aiter_dir/{name}" ]' for name in (first, Path(first).name))
    lines = [
        f": {_PURPOSE};",
        '_aiter_dir=$(readlink -f -- "${BASH_SOURCE:-$0}" 2>/dev/null) || _aiter_dir=/dev/null;',
        "_aiter_dir=${_aiter_dir%/env.sh} _aiter_missing=;",
        f"{beside} || _aiter_dir={shlex.quote(str(directory))};",
    ]
    for variable, name in files.items():
        path = f'"$_aiter_dir/{name}"'
        complaint = f'"env.sh: no $_aiter_dir/{name}, so {variable} is not set; run aiter-tuner deploy"'
        lines += [
            f"if [ -f {path} ]; then",
            f"    export {variable}={path};",
            f"else printf '%s\\n' {complaint} >&2; _aiter_missing=1; fi;",
        ]
    forget = "unset _aiter_dir _aiter_missing"
    return "\n".join([*lines, f'if [ -z "$_aiter_missing" ]; then {forget}; else {forget}; false; fi\n'])


def is_env_script(path: Path) -> bool:
    """Whether a release of ours wrote the file."""
    return path.is_file() and _PURPOSE.encode() in path.read_bytes()[:100]
