"""What a directory's results come to, in a few sentences. Each says what it takes to get that gain."""

from collections import Counter
from collections.abc import Collection
from statistics import geometric_mean

from tuner.report.text import counted
from tuner.store.manifest import Entry, Status


def gain_lines(entries: Collection[Entry], is_amd: bool) -> list[str]:
    """The gain of env.sh first, and then those that need more than that."""
    lines = []
    for status, words in ((Status.UNPROVEN, "Not verified"), (Status.WITHDRAWN, "Withdrawn")):
        if count := sum(entry.status is status for entry in entries):
            lines.append(f"{words}, so not deployed and not counted below: {counted(count, 'shape')}.")
    if switched := sum(bool(entry.needs) for entry in entries if entry.status.ships):
        lines.append(f"Not counted below: {counted(switched, 'shape')} that aiter looks up only with other variables.")
    entries = [entry for entry in entries if entry.status.ships and not entry.needs]
    gains = [entry.gain for entry in entries if entry.gain and not entry.via_triton]
    if gains:
        way = "env.sh" if is_amd else "env.sh and tuner.runtime (aiter launches no row on this device)"
        faster, mean = (
            sum(gain.is_clear for gain in gains),
            geometric_mean(gain.before_us / gain.after_us for gain in gains),
        )
        lines.append(
            f"With {way}: {mean:.2f}x in geometric mean, clearly faster on {faster} of {counted(len(gains), 'shape')}."
        )
        sources = Counter(gain.source for gain in gains)
        lines.append(f"The baseline is {', '.join(f'{source} ({count})' for source, count in sources.items())}.")
    if bypassed := sum(entry.via_triton for entry in entries):
        lines.append(
            f"env.sh changes nothing for {counted(bypassed, 'shape')} that the engine sends to aiter's Triton GEMM."
        )
    if unknown := len(entries) - len(gains) - bypassed:
        lines.append(
            f"For {counted(unknown, 'shape')} the gain cannot be told: what ran before is wrong, or could not be timed."
        )
    by_family: dict[str, list[float]] = {}
    for entry in entries:
        for family, gain in entry.triton_gains.items():
            by_family.setdefault(family, []).append(gain.before_us / gain.after_us)
    way = "Only with install-triton" if is_amd else "Apart from that"
    for family, ratios in by_family.items():
        mean = geometric_mean(ratios)
        lines.append(f"{way}: {family} is {mean:.2f}x its stock files on {counted(len(ratios), 'shape')}.")
    if detours := [
        entry.gain.after_us / entry.us for entry in entries if entry.gain and entry.winner != entry.gain.after
    ]:
        lines.append(
            f"Only with tuner.runtime: a further {geometric_mean(detours):.2f}x on {counted(len(detours), 'shape')}."
        )
    return lines
