"""Asks the engine again with our tables in place, and withdraws what it passes over or what moves a layer."""

from dataclasses import replace

from tuner.core.table import Key
from tuner.deploy.overlay import make_overlay
from tuner.support.errors import InputError, SetupError
from tuner.tables.manifest import Status
from tuner.tuning.context import Progress, Run
from tuner.tuning.results import Results, applied, held_back, stored_result
from tuner.workload.answers import Answer
from tuner.workload.asking import Question
from tuner.workload.reach import Reach, reach_with


def _asked(run: Run) -> tuple[Question, Answer] | None:
    """No engine reads the rows of another make of GPU, and without an aiter there is no overlay."""
    return run.workload.asked if run.runner.machine.device.is_amd and run.server.tree else None


def for_the_engine(run: Run, results: Results) -> Results:
    """Marks the results as ones that the engine will judge, and keeps only the Triton files that it reads now."""
    if not (asked := _asked(run)):
        return results
    seen, marked = asked[1].observation, dict(results)
    read = {(call.kernel, call.shape.sizes[1:]) for step in seen.steps for call in step.calls if call.shape}
    for key, result in results.items():
        if entry := result.entry:
            kept = {family for family in entry.triton if (family, key.shape.sizes[1:]) in read}
            entry = replace(
                entry,
                asked=f"{seen.engine} {seen.versions[seen.engine]}",
                triton={family: entry.triton[family] for family in entry.triton if family in kept},
                triton_gains={family: gain for family, gain in entry.triton_gains.items() if family in kept},
            )
            marked[key] = replace(result, entry=entry)
    return marked


def ask_again(run: Run, results: Results) -> tuple[Results, Reach | None]:
    """Returns the results, with those held back that the engine speaks against."""
    tuned = applied(run, results.values())
    if not ((asked := _asked(run)) and tuned.tables):
        return results, None
    overlay = make_overlay(tuned, run.server)
    try:
        reach = reach_with(
            asked, tuned, overlay, run.server, lambda at: run.watcher(Progress("asking again", subject=at))
        )
    except (InputError, SetupError) as error:
        cause = f"with our tables in place, {' '.join(str(error).splitlines()[:2])}"
        return {key: held_back(r, Status.UNPROVEN, cause) if r.ships else r for key, r in results.items()}, None

    shipping = [key for key in tuned.routes if key in tuned.manifest.entries and key not in overlay.left_out]
    causes: dict[Key, str] = {key: cause for key, cause in reach.missed.items() if key in shipping}
    for cause, layers in reach.moved.items():
        sizes = {layer.sizes for layer in layers}
        alike = [key for key in shipping if key.shape.with_batch(1).sizes in sizes]
        causes |= dict.fromkeys(alike or (key for key in shipping if key in results), cause)
    withdrawn = {
        key: held_back(
            results[key] if key in results and results[key].ships else stored_result(tuned, key),
            Status.WITHDRAWN,
            cause,
        )
        for key, cause in causes.items()
    }
    return results | withdrawn, reach
