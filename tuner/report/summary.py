"""The closing table of a run, and the proofs of `verify`."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tuner.deploy.files import ENV_FILE
from tuner.report.text import caveat, columns, micros
from tuner.sources.reading import Reading
from tuner.verify.proof import Proof

if TYPE_CHECKING:
    from tuner.tuning.run import Summary


def summary_text(summary: "Summary") -> str:
    worst = {
        proof.key: proof for proof in sorted(summary.proofs, key=lambda proof: (bool(proof.fault), bool(proof.doubt)))
    }
    rows: list[tuple[object, ...]] = []
    for result in summary.results:
        if entry := result.entry:
            gain = f"{entry.speedup[0]:.2f}x" if entry.speedup else "-"
            verified = _result(worst[result.key], "yes") if result.key in worst else "-"
            times = (micros(entry.default_us), micros(entry.us))
            rows.append((result.key.shape, entry.trials, *times, gain, f"{entry.rel_err:.1e}", verified, entry.winner))
        else:
            rows.append((result.key.shape, *"------", "not tuned"))
    device = summary.machine.device
    lines = [f"{device}. {caveat(summary.mode, device.gfx)}".rstrip()]
    if rows:
        lines.append(
            columns(("shape", "trials", "default µs", "best µs", "speed-up", "error", "verified", "winner"), rows)
        )
    lines += [f"{result.key.shape}: {note}" for result in summary.results for note in result.notes]
    lines += [f"{proof.key.shape}: verify: {proof.objection}" for proof in summary.proofs if proof.objection]
    if summary.interrupted:
        lines.append("Interrupted, and not verified. The same command resumes.")
    elif any(result.entry for result in summary.results):
        lines.append(f"To use the tables: source {shlex.quote(str(summary.directory / ENV_FILE))}")
    return "\n".join(lines)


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
                **(asdict(r.entry) if r.entry else {}),
                "notes": r.notes,
            }
            for r in summary.results
        ],
        "refused": [asdict(refusal) for refusal in summary.refusals],
        "verified": proofs_json(summary.proofs),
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


def reading_notes(reading: Reading) -> list[str]:
    others = ", ".join(f"{family} ({count})" for family, count in reading.others.items())
    return [*reading.notes, *([f"left out, as shapes of other kernel families: {others}"] if others else [])]
