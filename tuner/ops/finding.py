import re
from dataclasses import dataclass
from pathlib import Path

RETUNE = "tune the shape again, or delete the row"
MERGE = "deploy one file, made by aiter-tuner merge"


@dataclass(frozen=True, slots=True)
class Finding:
    """This is a reason why aiter would crash on, ignore or misuse a row."""

    origin: str  # file:line, or a variable's name
    cause: str
    remedy: str
    is_error: bool = True  # False where aiter still does what the row says, or only some releases do not
    is_fixable: bool = False
    unbuilt_module: str = ""  # the module of aiter's that was built without the row's kernel, if that is the cause
    is_guarded: bool = False  # whether the deployment of a row that a run has tuned keeps it from happening
    lacks_kernel: bool = False  # whether the cause is that this aiter has no such kernel
    is_duplicate: bool = False  # whether the cause is an earlier row of the file under the same key
    is_judged: bool = True  # False for what `unjudged` makes

    @classmethod
    def of_error(cls, path: Path, error: Exception, remedy: str) -> "Finding":
        """Makes the finding for a file that could not be read."""
        match = re.fullmatch(r"(?::(\d+))?:? ?(.*)", str(error).removeprefix(str(path)), re.DOTALL)
        assert match
        cause, _, advice = match[2].partition("; ")
        return cls(f"{path}:{match[1] or 1}", cause, advice or remedy)

    @property
    def line(self) -> int:
        return line_of(self.origin)

    @property
    def level(self) -> str:
        return "error" if self.is_error else "warning"

    def described(self) -> dict[str, object]:
        file, _, line = self.origin.rpartition(":")
        place = {"file": file, "line": int(line)} if file else {"variable": self.origin}
        return {**place, "level": self.level, "cause": self.cause, "remedy": self.remedy, "fixable": self.is_fixable}

    def __str__(self) -> str:
        remedy = f"{self.remedy} (--fix does)" if self.is_fixable else self.remedy
        return f"{self.origin}: {self.level}: {self.cause}; {remedy}"


def line_of(origin: str) -> int:
    return int(origin.rpartition(":")[2])


def unjudged(origin: str, why: str) -> Finding:
    """Says that a row may be right or wrong. `check` counts rows by `why`, so keep a row's own cells out of it."""
    return Finding(origin, why, "", is_error=False, is_judged=False)
