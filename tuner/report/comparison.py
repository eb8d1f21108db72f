"""The answers of `compare`, as text and JSON."""

from dataclasses import asdict
from statistics import median
from typing import Any

from tuner.core.statistics import CANNOT_TELL, FASTER, SAME, SLOWER, verdict
from tuner.measure.benchmark import Pairs
from tuner.report.text import columns, micros
from tuner.tables.comparison import Comparison, LayerGain, StepGain

NOT_INCLUDED = "Only the tuned layers count: attention, communication and the other layers are not included."
STEP_COLUMNS = ("batch", "before ms", "after ms", "saved ms", "95% interval", "speed-up", "result")
LAYER_COLUMNS = ("layer", "calls", "shape", "before µs", "after µs", "saved ms", "share of the step")


def millis(ms: float) -> str:
    return f"{ms:,.0f}" if abs(ms) >= 1000 else f"{round(ms, 3) + 0.0:.3f}"  # adding zero drops the sign of -0.0


def step_verdict(step: StepGain) -> str:
    if step.interval_ms is None:
        return "estimate"
    low, high = step.interval_ms
    if low == high == 0:  # both sides launch the same kernels
        return SAME
    if low > 0:
        return FASTER
    return SLOWER if high < 0 else CANNOT_TELL


def _step_cells(step: StepGain) -> tuple[object, ...]:
    interval = " to ".join(map(millis, step.interval_ms)) if step.interval_ms else "-"
    times = map(millis, (step.before_ms, step.after_ms, step.saved_ms))
    return step.batch, *times, interval, f"{step.before_ms / step.after_ms:.2f}x", step_verdict(step)


def _layer_cells(step: StepGain, layer: LayerGain) -> tuple[object, ...]:
    """Returns a layer's line. Its share is of the step's time before, since the savings of layers can cancel."""
    share = layer.count * layer.before_us / sum(other.count * other.before_us for other in step.layers)
    times = micros(layer.before_us), micros(layer.after_us), millis(layer.saved_ms)
    return layer.name, layer.count, layer.shape, *times, f"{share:.0%}"


def step_rows(comparison: Comparison) -> list[tuple[object, ...]]:
    return [_step_cells(step) for step in comparison.steps]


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


def steps_text(comparison: Comparison) -> str:
    table = columns(STEP_COLUMNS, step_rows(comparison))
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


def pairs_text(pairs: Pairs, unit: str) -> str:
    rows = [
        (number, f"{old:g}", f"{new:g}")
        for number, (old, new) in enumerate(zip(pairs.before, pairs.after, strict=True), 1)
    ]
    rows_and_median = [*rows, ("median", f"{median(pairs.before):g}", f"{median(pairs.after):g}")]
    speedup = pairs.speedup
    closing = (
        f"{verdict(speedup)}: {speedup.value:.3f}x with env.sh (95% interval {speedup.low:.3f} to {speedup.high:.3f})"
    )
    if verdict(speedup) == CANNOT_TELL:
        closing += "; more --pairs narrow the interval"
    return "\n".join([columns(("pair", f"without ({unit})", f"with ({unit})"), rows_and_median), closing])


def pairs_json(pairs: Pairs) -> dict[str, Any]:
    return {**asdict(pairs), "speedup": asdict(pairs.speedup), "result": verdict(pairs.speedup)}
