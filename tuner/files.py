"""Reading users' files, writing ours, and finding those that ship with the package."""

import os
import uuid
from pathlib import Path

from tuner.errors import InputError

MAX_BYTES = 512 * 2**20


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_BYTES // 2**20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()


def write_text(path: Path, text: str) -> None:
    """Replace `path` in one step, so that a reader, a crash or a full disk never meets half a file."""
    if holds(path, text):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def bundled(relative: str) -> Path:
    """A file under search_spaces/ or configs/shapes/: inside the wheel, or at the top of a checkout."""
    package = Path(__file__).parent
    return (package / "data" if (package / "data").is_dir() else package.parent) / relative
