"""One self-contained HTML page about a directory of results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tuner.core.candidate import Candidate
from tuner.core.outcomes import Failed, Measured
from tuner.core.table import Key, Trial
from tuner.ops.registry import op_of
from tuner.ops.tiles import short_name
from tuner.report import comparison as comparison_words
from tuner.report import plot
from tuner.report.roofline import Floor, floor, peaks_of
from tuner.report.summary import gain_lines, mean_speedup, speedup_words
from tuner.report.text import caveat, counted, micros
from tuner.support.errors import InputError
from tuner.tables.comparison import Benchmark, Comparison, StepGain, read_comparison
from tuner.tables.directory import Tuned
from tuner.tables.manifest import Entry, Gain, Status
from tuner.tables.trials import read_trials_in

_MOST_REJECTED = 10  # listed for each shape
_MOST_DOTS = 64
_MOST_UNFOLDED = 24  # shapes; with more, each layer's details start closed
_SLOWEST_SHOWN = 4  # times the best


@dataclass(frozen=True)
class _Shape:
    key: Key
    entry: Entry | None
    trials: list[Trial]

    @property
    def gains(self) -> list[Gain]:
        """Returns what changes for the server: by the Triton files where its engine reads those, else by the table."""
        if not self.entry:
            return []
        return list(self.entry.triton_gains.values() if self.entry.via_triton else filter(None, [self.entry.gain]))

    @property
    def layer(self) -> str:
        shape = self.key.shape
        return f"{op_of(shape).label} {shape.layer} on {self.key.gfx}"

    @property
    def floor(self) -> Floor | None:
        peaks = peaks_of(self.key.gfx, self.key.cu_num, self.entry.conditions["device"]) if self.entry else None
        return floor(self.key.shape, peaks) if peaks else None

    @property
    def rejected(self) -> list[Trial]:
        return [trial for trial in self.trials if isinstance(trial.outcome, Failed)]

    def progress(self) -> tuple[list[tuple[float, float]], str]:
        """Returns each trial, and the line of the best so far, in a box of 100 by 40 with the best at the bottom."""
        times = [(i, t.outcome.us) for i, t in enumerate(self.trials) if isinstance(t.outcome, Measured)]
        best = min((us for _, us in times), default=1.0)
        dots = [
            (round(100 * i / len(self.trials), 1), round(40 * max(1 - math.log(us / best, _SLOWEST_SHOWN), 0), 1))
            for i, us in times
        ]
        steps: list[tuple[float, float]] = []
        for x, y in dots:
            if not steps or y > steps[-1][1]:
                steps.append((x, y))
        line = "".join(f"H{x}V{y}" if i else f"M{x} {y}" for i, (x, y) in enumerate(steps))
        return dots[:: 1 + len(dots) // _MOST_DOTS], f"{line}H100" if line else ""


@dataclass(frozen=True)
class _Layer:
    """These are the shapes that differ only in their batch size."""

    name: str
    shapes: list[_Shape]

    @property
    def gains(self) -> list[Gain]:
        return [gain for shape in self.shapes for gain in shape.gains]

    @property
    def unfinished(self) -> int:
        return sum(not (shape.entry and shape.entry.status is Status.DONE) for shape in self.shapes)


def _kernel_names(before: str, after: str) -> tuple[str, str]:
    """Returns their short names, with the parameters that differ where those names are the same."""
    old, new = Candidate.parse(before), Candidate.parse(after)
    if old == new or short_name(old) != short_name(new):
        return short_name(old), "the same" if old == new else short_name(new)

    def apart(one: Candidate, other: Candidate) -> str:
        return " ".join(
            [short_name(one), *(f"{name}={value}" for name, value in one.params if (name, value) not in other.params)]
        )

    return apart(old, new), apart(new, old)


def _left_out(steps: Sequence[StepGain]) -> list[str]:
    """Returns a line for each reason why layers are in no step, or not in some."""
    layers: dict[str, dict[str, None]] = {}
    batches: dict[str, set[int]] = {}
    for step in steps:
        for name, reason in step.left_out.items():
            layers.setdefault(reason, {})[name] = None
            batches.setdefault(reason, set()).add(step.batch)
    some = {
        reason: f" (at {len(sizes)} of the batch sizes)" for reason, sizes in batches.items() if len(sizes) < len(steps)
    }
    return [f"{', '.join(names)}{some.get(reason, '')}: {reason}" for reason, names in layers.items()]


def render_page(directory: Path) -> str:
    manifest = Tuned.read(directory).manifest
    if not manifest.run:
        raise InputError(f"{directory}: no manifest.json here; name the --out of a tuning run")
    trials: dict[Key, list[Trial]] = {key: [] for key in manifest.entries}
    for trial in read_trials_in(directory):
        trials.setdefault(trial.key, []).append(trial)
    shapes = [_Shape(key, manifest.entries.get(key), trials[key]) for key in sorted(trials, key=Key.order)]
    comparison = read_comparison(directory, Comparison)
    steps = sorted(comparison.steps, key=lambda step: step.batch) if comparison else []
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    return templates.get_template("page.html").render(
        run=manifest.run,
        benchmark=read_comparison(directory, Benchmark),
        comparison=comparison,
        steps=steps,
        left_out=_left_out(steps),
        plot=plot.step_plot(steps) if steps else None,
        box=plot,
        kernel_names=_kernel_names,
        speedup_words=speedup_words,
        mean_speedup=mean_speedup,
        counted=counted,
        words=comparison_words,
        answer=gain_lines(list(manifest.entries.values()), manifest.run.device.gfx.startswith("gfx")),
        verified=sum(entry.status.ships for entry in manifest.entries.values()) if manifest.run.mode == "live" else 0,
        short_name=lambda name: short_name(Candidate.parse(name)),
        caveat=caveat(manifest.run.mode, manifest.run.device.gfx),
        shapes=shapes,
        layers=[_Layer(name, list(members)) for name, members in groupby(shapes, lambda shape: shape.layer)],
        is_small=len(shapes) <= _MOST_UNFOLDED,
        widest_gain=max((gain.speedup[0] for shape in shapes for gain in shape.gains), default=1.0),
        most_rejected=_MOST_REJECTED,
        slowest_shown=_SLOWEST_SHOWN,
        micros=micros,
    )
