"""Reading users' files, writing ours, and finding those that ship with the package."""

import gzip
import io
import logging
import os
import stat
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from tuner.support.errors import InputError

MAX_BYTES = 512 * 2**20
DRAFTS = f".*.{'[0-9a-f]' * 32}.tmp"  # the pattern of what a killed writer leaves behind
READ_ERRORS = (OSError, EOFError, zlib.error)  # the last two are gzip's
_ATTEMPTS = 5
_GZIP = ".gz"
_ARCHIVES = (".xz", ".bz2", ".zst", ".lz4", ".zip", ".7z")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")

log = logging.getLogger(__name__)


def kind_of(path: Path) -> str:
    """Returns the extension that says what a file holds: .csv for list.CSV and for list.csv.gz."""
    return Path(path.name.lower().removesuffix(_GZIP)).suffix


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == _GZIP


def open_bytes(path: Path) -> io.BufferedIOBase:
    return gzip.open(path) if is_gzipped(path) else path.open("rb")


def first_bytes(path: Path, count: int) -> bytes:
    """Returns them for a look at what the file is. Why it cannot be read is left for its reader to say."""
    with suppress(*READ_ERRORS), open_bytes(path) as file:
        return file.read(count)
    return b""


def read_text(path: Path) -> str:
    with _reading(path, "utf-8-sig", None) as file:
        return file.read()


def read_lines(path: Path, most: int | None = None) -> list[str]:
    """Returns the lines as they are, with their endings and any byte order mark."""
    with _reading(path, "utf-8", "") as file:
        return list(islice(file, most))


@contextmanager
def _reading(path: Path, encoding: str, newline: str | None) -> Iterator[TextIO]:
    try:
        with open_bytes(path) as file:
            size = file.seek(MAX_BYTES + 1) if is_gzipped(path) else path.stat().st_size  # gzip stops at its end
            if size > MAX_BYTES:
                raise InputError(f"{path}: larger than the limit of {MAX_BYTES // 2**20} MiB; split it")
            if is_gzipped(path):
                file.seek(0)
            yield io.TextIOWrapper(cast(BinaryIO, file), encoding, newline=newline)
    except READ_ERRORS as error:
        raise unreadable(path, error) from None
    except UnicodeDecodeError:
        raise not_text(path) from None


def unreadable(path: Path, error: Exception) -> InputError:
    """Explains one of READ_ERRORS."""
    cause = getattr(error, "strerror", None) or f"it cannot be unpacked as gzip ({error}); fetch or pack it again"
    return InputError(f"{path}: {cause}")


def not_text(path: Path) -> InputError:
    if (kind := kind_of(path)) in _ARCHIVES:
        return InputError(f"{path}: this is a {kind} archive, and we read only gzip; unpack it")
    if kind in _WORKBOOKS:
        return InputError(f"{path}: this is a workbook; save its sheet as CSV")
    return InputError(f"{path}: not UTF-8 text; save it as UTF-8, or unpack it if it is an archive")


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == _encoded(text)


def write_text(path: Path, text: str, like: Path | None = None) -> None:
    """Replaces `path` in one step, so that a reader, a crash or a full disk never meets half a file.

    A link is followed. The new file has the mode and the owner of the old one, or of `like`.
    """
    with named_in_errors(path):
        if path.exists() and not path.is_file():  # such as /dev/stdout, which is not ours to replace
            path.write_bytes(_encoded(text))
        elif not holds(path, text):
            with _drafted(path, text, like or path) as commit:
                commit()


def edit_text(path: Path, edit: Callable[[list[str]], str]) -> None:
    """Replaces a file by what `edit` makes of its lines, and starts again if someone else writes to it meanwhile."""
    if is_gzipped(path):
        raise InputError(f"{path}: we do not change a packed file; unpack it first")
    for _ in range(_ATTEMPTS):
        lines = read_lines(path)
        old, new = "".join(lines), edit(lines)
        if new == old:
            return
        with named_in_errors(path), _drafted(path, new, path) as commit:
            if holds(path, old):
                commit()
                return
    raise InputError(
        f"{path}: left as it was, since another program keeps writing to it; stop that, and run this again"
    )


@contextmanager
def named_in_errors(path: Path) -> Iterator[None]:
    """A failed write names no file, or else only our draft of it."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextmanager
def _drafted(path: Path, text: str, like: Path) -> Iterator[Callable[[], object]]:
    """Puts the text on the disk beside the file, and gives the step that makes it the file."""
    target = Path(os.path.realpath(path))
    with suppress(FileExistsError):  # a file in the directory's place gets a plainer error below
        target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            with suppress(FileNotFoundError):
                _copy_access(like, draft)
            file.write(_encoded(text))
            file.flush()
            os.fsync(file.fileno())
        yield lambda: draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(source: Path, draft: Path) -> None:
    wanted = source.stat()
    for owner, group in ((-1, wanted.st_gid), (wanted.st_uid, -1)):  # any member may set the group, only root the owner
        with suppress(OSError):
            os.chown(draft, owner, group)
    with suppress(PermissionError):  # some network and FAT mounts have no modes
        draft.chmod(stat.S_IMODE(wanted.st_mode))
    if (draft.stat().st_uid, draft.stat().st_gid) != (wanted.st_uid, wanted.st_gid):
        log.warning("%s: the new file is yours, since you may not give it to the owner of the old one", source)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")  # a path that is not UTF-8 keeps its bytes


def bundled(relative: str) -> Path:
    """Returns a file under search_spaces/ or configs/shapes/: inside the wheel, or at the top of a checkout."""
    package = Path(__file__).parents[1]
    return (package / "data" if (package / "data").is_dir() else package.parent) / relative
