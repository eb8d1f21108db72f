"""Plain text. Nothing is cut to the terminal's width."""

from collections.abc import Iterable, Sequence

_MOST_ALIKE = 3


def columns(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def micros(us: float | None) -> str:
    return "-" if us is None else f"{us:,.0f}" if us >= 1000 else f"{us:.2f}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def caveat(mode: str, gfx: str) -> str:
    """Returns a warning for results that say nothing about a real GPU, or else nothing."""
    if mode != "live":
        return "Replayed from a recording: nothing was run or verified."
    return "CPU results: they show that the pipeline works, and say nothing about any GPU." if gfx == "cpu" else ""


def folded(lines: Iterable[str]) -> list[str]:
    """Lines of the form "subject: words", with one line for all that end in the same words, if they are many."""
    groups: dict[str, list[str]] = {}
    for line in dict.fromkeys(lines):
        groups.setdefault(line.rpartition(": ")[2], []).append(line)
    shown = []
    for group in groups.values():
        shown += group if len(group) <= _MOST_ALIKE else [f"{group[0]} (and {len(group) - 1} more like it)"]
    return shown


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count:,} {noun}s"
