"""The closing table of a run, what its results come to, and the proofs of `verify`."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any

from tuner.core.candidate import Candidate
from tuner.core.statistics import CANNOT_TELL
from tuner.deploy.files import ENV_FILE
from tuner.measure.proof import Proof
from tuner.ops.registry import engine_families
from tuner.ops.tiles import short_name
from tuner.report.comparison import comparison_json, steps_text
from tuner.report.text import caveat, columns, counted, folded, micros
from tuner.tables.manifest import Entry, Gain, Status
from tuner.workload.reach import Reach
from tuner.workload.requests import Workload

if TYPE_CHECKING:
    from tuner.tuning.results import Result
    from tuner.tuning.run import Summary


def summary_text(summary: "Summary") -> str:
    rows = [_row(result, summary.mode) for result in summary.results]
    device = summary.machine.device
    lines = [f"{device}. {caveat(summary.mode, device.gfx)}".rstrip()]
    if rows:
        lines.append(
            columns(("shape", "trials", "before µs", "after µs", "speed-up", "error", "verified", "kernel"), rows)
        )
    lines += folded(f"{result.key.shape}: {note}" for result in summary.results for note in result.notes)
    lines += folded(
        f"{result.key.shape}: {result.entry.status.value}: {result.entry.cause}"
        for result in summary.results
        if result.entry and result.entry.cause
    )
    lines += gain_lines([result.entry for result in summary.results if result.entry], device.is_amd)
    if summary.unfinished and not summary.interrupted:
        some = ", ".join(map(str, summary.unfinished[:3])) + (" and others" if len(summary.unfinished) > 3 else "")
        lines.append(
            f"The time ran out with {len(summary.unfinished)} shapes unfinished: {some}. The same command resumes."
        )
    if summary.interrupted:
        lines.append("Interrupted. Only what was proven is in the tables, and the same command resumes.")
    if summary.reach:
        lines += reach_lines(summary.reach)
    if summary.overlay:
        shown = {result.key for result in summary.results if not result.ships}
        left_out = summary.overlay.left_out.items()
        lines += folded(
            f"{key.shape}: left out of deploy/: {cause}" for key, (cause, _) in left_out if key not in shown
        )
        if not summary.results or any(result.ships for result in summary.results):
            lines.append(how_to_use(summary.directory))
    elif any(result.ships for result in summary.results):
        lines.append(f"No aiter is installed, so there is no env.sh. Where the server's is: {_run(summary.directory)}")
    if summary.comparison:
        lines.append(steps_text(summary.comparison))
    return "\n".join(lines)


def how_to_use(directory: Path) -> str:
    return f"To use the tables: {_run(directory)}\nOr in your shell: source {shlex.quote(str(directory / ENV_FILE))}"


def _run(directory: Path) -> str:
    return f"aiter-tuner run {shlex.quote(str(directory))} -- COMMAND"


def reach_lines(reach: Reach) -> list[str]:
    paths = "" if reach.moved else ", and no layer changes its path"
    return [
        f"Asked with our tables in place, the engine reads {counted(len(reach.hit), 'row')} of ours{paths}.",
        *reach.problems(),
    ]


def reach_json(reach: Reach) -> dict[str, Any]:
    return {"rows_read": sorted(str(key.shape) for key in reach.hit), "problems": reach.problems()}


def _row(result: "Result", mode: str) -> tuple[object, ...]:
    """Returns what its row or its Triton file gives the shape; or where aiter has no sound kernel, the winner."""
    entry, route = result.entry, result.route
    if not (entry and route):
        return (result.key.shape, *"------", "not tuned")
    by_file = next(iter(entry.triton_gains.values())) if entry.via_triton and len(entry.triton_gains) == 1 else None
    kernel = short_name(Candidate.parse(by_file.after if by_file else route.table_kernel or entry.winner))
    if gain := by_file or entry.gain:
        times = (micros(gain.before_us), micros(gain.after_us), speedup_words(gain))
    else:
        times = ("-", micros(float(route.table_us or entry.us)), "-")
    verified = "yes" if mode == "live" else "-"
    if not result.ships:
        failed = [_result(proof, "") for proof in result.proofs if proof.objection]
        verified = "withdrawn" if entry.status is Status.WITHDRAWN else min(failed, default="no")
        return (result.key.shape, entry.trials, *"----", verified, "what the server had")
    if not (route.table_kernel or by_file):
        kernel += ", only with tuner.runtime"
    elif entry.via_triton and not by_file:
        kernel += ", which the engine does not ask for"
    return (result.key.shape, entry.trials, *times, f"{entry.rel_err:.1e}", verified, kernel)


def summary_json(summary: "Summary") -> dict[str, Any]:
    device = summary.machine.device
    return {
        "mode": summary.mode,
        "device": {"gfx": device.gfx, "cu_num": device.cu_num, "name": device.name},
        "out": str(summary.directory),
        "interrupted": summary.interrupted,
        "shapes": [
            {
                "shape": str(r.key.shape),
                "tuned": bool(r.entry),
                **({**r.entry.described(), "status": r.entry.status.value} if r.entry else {}),
                "notes": r.notes,
            }
            for r in summary.results
        ],
        "warnings": summary.warnings,
        "unfinished": list(map(str, summary.unfinished)),
        "refused": [asdict(refusal) for refusal in summary.refusals],
        "verified": proofs_json(summary.proofs),
        "asked_again": summary.reach and reach_json(summary.reach),
        "model": summary.comparison and comparison_json(summary.comparison),
    }


def _result(proof: Proof, passed: str) -> str:
    if proof.fault:
        return "FAILED"
    return "cannot tell" if proof.doubt else passed


def proofs_text(proofs: Sequence[Proof]) -> str:
    rows = (
        (
            p.key.shape,
            p.source,
            micros(p.default_us),
            micros(p.us),
            "-" if p.rel_err is None else f"{p.rel_err:.1e}",
            _result(p, "ok"),
            p.ran,
        )
        for p in proofs
    )
    table = columns(("shape", "by", "default µs", "µs", "error", "result", "ran"), rows)
    return "\n".join([table, *(f"{proof.key.shape}: {proof.objection}" for proof in proofs if proof.objection)])


def proofs_json(proofs: Sequence[Proof]) -> list[dict[str, Any]]:
    return [
        {**vars(proof), "key": proof.key.stored_cells(), "shape": str(proof.key.shape), "ok": not proof.objection}
        for proof in proofs
    ]


def workload_notes(workload: Workload) -> list[str]:
    others = ", ".join(f"{family} ({count})" for family, count in workload.others.items())
    notes = [*workload.notes, *(f"cannot be tuned: {line}" for line in workload.untuned)]
    return [*notes, *([f"left out, as shapes of other kernel families: {others}"] if others else [])]


def _is_told(gain: Gain) -> bool:
    return gain.before == gain.after or gain.is_clear or gain.speedup[2] < 1


def speedup_words(gain: Gain) -> str:
    return f"{gain.speedup[0]:.2f}x" if _is_told(gain) else CANNOT_TELL


def mean_speedup(gains: Iterable[Gain]) -> float:
    """Returns the geometric mean, in which a gain that cannot be told counts as none."""
    return geometric_mean(gain.before_us / gain.after_us if _is_told(gain) else 1 for gain in gains)


def gain_lines(entries: Collection[Entry], is_amd: bool) -> list[str]:
    """Returns the gain of the tables first, and then those that need more than that."""
    lines = []
    for status, words in ((Status.UNPROVEN, "Not verified"), (Status.WITHDRAWN, "Withdrawn")):
        if count := sum(entry.status is status for entry in entries):
            lines.append(f"{words}, so not deployed and not counted below: {counted(count, 'shape')}.")
    if switched := sum(bool(entry.needs) for entry in entries if entry.status.ships):
        lines.append(f"Not counted below: {counted(switched, 'shape')} that aiter looks up only with other variables.")
    entries = [entry for entry in entries if entry.status.ships and not entry.needs]
    gains = [entry.gain for entry in entries if entry.gain and not entry.via_triton]
    if gains:
        way = "the tables" if is_amd else "the tables and tuner.runtime (aiter launches no row on this device)"
        if {Candidate.parse(gain.after).family for gain in gains} <= {family.name for family in engine_families()}:
            way = "the engine's files"
        faster, mean = sum(gain.is_clear for gain in gains), mean_speedup(gains)
        lines.append(
            f"With {way}: {mean:.2f}x in geometric mean, clearly faster on {faster} of {counted(len(gains), 'shape')}."
        )
        sources = Counter(gain.source for gain in gains)
        lines.append(f"The baseline is {', '.join(f'{source} ({count})' for source, count in sources.items())}.")
    if bypassed := sum(entry.via_triton for entry in entries):
        lines.append(f"The engine sends {counted(bypassed, 'shape')} to aiter's Triton GEMMs, which read no table.")
    if unknown := len(entries) - len(gains) - bypassed:
        lines.append(
            f"For {counted(unknown, 'shape')} the gain cannot be told: what ran before is wrong, or was not timed."
        )
    by_family: dict[str, list[Gain]] = {}
    for entry in entries:
        for family, gain in entry.triton_gains.items():
            by_family.setdefault(family, []).append(gain)
    way = "With run or install-triton" if is_amd else "Apart from that"
    for family, own in by_family.items():
        lines.append(f"{way}: {family} is {mean_speedup(own):.2f}x its stock files on {counted(len(own), 'shape')}.")
    served = [entry for entry in entries if not (entry.via_triton and entry.winner in entry.triton.values())]
    if further := [e.gain.after_us / e.us for e in served if e.gain and e.winner != e.gain.after]:
        lines.append(
            f"Only with tuner.runtime: a further {geometric_mean(further):.2f}x on {counted(len(further), 'shape')}."
        )
    return lines
