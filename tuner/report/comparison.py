"""The answers of `compare`, as text and JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import count
from statistics import median
from typing import Any

from tuner.core.statistics import CANNOT_TELL, FASTER, SAME, SLOWER, verdict
from tuner.report.text import columns, counted, micros
from tuner.tables.comparison import Benchmark, Comparison, Figure, LayerGain, StepGain

NOT_INCLUDED = "Only the tuned layers count: attention, communication and the other layers are not included."
_ESTIMATE = "estimate"
STEP_COLUMNS = ("batch", "before ms", "after ms", "saved ms", "95% interval", "speed-up", "result")
LAYER_COLUMNS = ("layer", "calls", "shape", "before µs", "after µs", "saved ms", "share of the step")
_OUTCOMES = {
    SLOWER: "take {} more time",
    FASTER: "take {} less time",
    _ESTIMATE: "change by an estimated {}",
    CANNOT_TELL: "cannot be told from before",
    SAME: "run the same kernels as before",
}
FIGURE_COLUMNS = ("figure", "without", "with", "speed-up", "95% interval", "result")


def millis(ms: float) -> str:
    return f"{ms:,.0f}" if abs(ms) >= 1000 else f"{round(ms, 3) + 0.0:.3f}"  # adding zero drops the sign of -0.0


def step_verdict(step: StepGain) -> str:
    if step.interval_ms is None:
        return _ESTIMATE
    low, high = step.interval_ms
    if low == high == 0:  # both sides launch the same kernels
        return SAME
    if low > 0:
        return FASTER
    return SLOWER if high < 0 else CANNOT_TELL


def _if_told(step: StepGain, gain: str) -> str:
    return "-" if step_verdict(step) == CANNOT_TELL else gain


def _step_cells(step: StepGain) -> tuple[object, ...]:
    interval = " to ".join(map(millis, step.interval_ms)) if step.interval_ms else "-"
    saved, speedup = (
        _if_told(step, gain) for gain in (millis(step.saved_ms), f"{step.before_ms / step.after_ms:.2f}x")
    )
    return step.batch, millis(step.before_ms), millis(step.after_ms), saved, interval, speedup, step_verdict(step)


def _layer_cells(step: StepGain, layer: LayerGain) -> tuple[object, ...]:
    """Returns a layer's line. Its share is of the step's time before, since the savings of layers can cancel."""
    share = layer.count * layer.before_us / sum(other.count * other.before_us for other in step.layers)
    times = micros(layer.before_us), micros(layer.after_us), _if_told(step, millis(layer.saved_ms))
    return layer.name, layer.count, layer.shape, *times, f"{share:.0%}"


def step_rows(steps: Sequence[StepGain]) -> list[tuple[object, ...]]:
    return [_step_cells(step) for step in steps]


def layer_rows(step: StepGain) -> list[tuple[object, ...]]:
    return [_layer_cells(step, layer) for layer in step.layers]


def _title(comparison: Comparison) -> str:
    return f"{comparison.model} ({comparison.serving}) on {comparison.device}, against {comparison.baseline}"


def method(comparison: Comparison) -> str:
    if not comparison.is_measured:
        return "summed over the final races (aiter-tuner compare measures it whole)"
    timers = {step.timer for step in comparison.steps} - {"summed"}
    whole = "in one graph" if timers == {"graph"} else f"in order, by the {' and '.join(sorted(timers))} timer"
    if not (summed := [step.batch for step in comparison.steps if step.timer == "summed"]):
        return f"measured {whole}"
    return f"measured {whole}, and from batch {min(summed)} on layer by layer" if timers else "measured layer by layer"


def steps_answer(steps: Sequence[StepGain]) -> str:
    """Returns one sentence about all batch sizes, with the range of each clear change."""
    parts: list[str] = []
    for result, words in _OUTCOMES.items():
        if alike := [step for step in steps if step_verdict(step) == result]:
            shares = sorted(abs(step.saved_ms) / step.before_ms for step in alike)
            amount = " to ".join(dict.fromkeys(f"{share:.1%}" for share in (shares[0], shares[-1])))
            where = f"{len(alike)} of {counted(len(steps), 'batch size')}" if not parts else len(alike)
            parts.append(f"{words.format(amount)} at {where}")
    return f"With the tables, a step's tuned layers {'; they '.join(parts)}."


def steps_text(comparison: Comparison) -> str:
    table = columns(STEP_COLUMNS, step_rows(comparison.steps))
    return "\n".join([f"{_title(comparison)}. One step, {method(comparison)}:", table, NOT_INCLUDED])


def comparison_text(comparison: Comparison) -> str:
    parts = []
    for step in comparison.steps:
        table = columns(LAYER_COLUMNS, layer_rows(step))
        left_out = (f"left out: {name}: {reason}" for name, reason in step.left_out.items())
        parts.append("\n".join([f"Batch {step.batch}", table, *left_out]))
    return "\n\n".join([*parts, *(f"FAILED: {fault}" for fault in comparison.faults), steps_text(comparison)])


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    steps = [{**asdict(step), "saved_ms": step.saved_ms, "result": step_verdict(step)} for step in comparison.steps]
    return {**asdict(comparison), "steps": steps, "note": NOT_INCLUDED}


def figure_rows(benchmark: Benchmark) -> list[tuple[object, ...]]:
    """Returns a line for each figure, with the median of each side."""
    rows: list[tuple[object, ...]] = []
    for figure in benchmark.figures:
        speedup, medians = figure.speedup, (f"{median(side):g}" for side in (figure.before, figure.after))
        ratio = "-" if verdict(speedup) == CANNOT_TELL else f"{speedup.value:.3f}x"
        rows.append((figure.name, *medians, ratio, f"{speedup.low:.3f} to {speedup.high:.3f}", verdict(speedup)))
    return rows


def benchmark_answer(benchmark: Benchmark) -> str:
    first, *others = benchmark.figures
    speedup = first.speedup
    measure = f"by {first.name} (95% interval {speedup.low:.3f} to {speedup.high:.3f})"
    if verdict(speedup) == CANNOT_TELL:
        answer = f"End to end, {len(first.before)} pairs of runs cannot tell whether the tables help, {measure}."
    else:
        answer = f"End to end, it is {verdict(speedup)} with the tables: {speedup.value:.3f}x {measure}."
    worse = [figure.name for figure in others if verdict(figure.speedup) == SLOWER]
    return f"{answer} It is slower by {' and by '.join(worse)}." if worse else answer


def benchmark_text(benchmark: Benchmark) -> str:
    first = benchmark.figures[0]
    pairs = zip(count(1), map("{:g}".format, first.before), map("{:g}".format, first.after))
    advice = " More --pairs narrow the interval." if verdict(first.speedup) == CANNOT_TELL else ""
    tables = (
        columns(("pair", f"without ({first.name})", "with"), pairs),
        columns(FIGURE_COLUMNS, figure_rows(benchmark)),
    )
    return "\n\n".join([*tables, benchmark_answer(benchmark) + advice])


def benchmark_json(benchmark: Benchmark) -> dict[str, Any]:
    """The figure that gives the verdict also stands at the top."""
    figures = list(map(_figure_json, benchmark.figures))
    return {**figures[0], **asdict(benchmark), "figures": figures}


def _figure_json(figure: Figure) -> dict[str, Any]:
    return {**asdict(figure), "speedup": asdict(figure.speedup), "result": verdict(figure.speedup)}
