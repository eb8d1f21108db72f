"""Compares two answers of an engine, without our tables and with them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tuner.core.shape import Shape
from tuner.core.table import Key, Table
from tuner.deploy.overlay import Overlay
from tuner.deploy.server import Server
from tuner.deploy.triton_files import layer_files
from tuner.ops.operation import Operation
from tuner.ops.registry import op_of
from tuner.tables.directory import Tuned
from tuner.workload.answers import Answer
from tuner.workload.asking import Question, Staged, ask, staged_name
from tuner.workload.observation import Observation, SeenCall


@dataclass
class Reach:
    """Says whether our rows get to the server, and whether they do more than choose kernels."""

    hit: set[Key] = field(default_factory=set)
    missed: dict[Key, str] = field(default_factory=dict)  # the call that it is for does not get it
    hidden: set[str] = field(default_factory=set)  # variables for which the server takes another table than ours
    moved: dict[str, set[Shape]] = field(default_factory=dict)  # in words, with the layers on either path

    def problems(self) -> list[str]:
        hidden = (
            f"the command or the engine sets {variable} itself, so the server reads none of our rows for it. Export "
            "it before env.sh or `aiter-tuner run`, which then merge its rows, and leave it out of the command"
            for variable in sorted(self.hidden)
        )
        return [*hidden, *(f"{key.shape}: {cause}" for key, cause in self.missed.items()), *self.moved]


def reach_with(
    asked: tuple[Question, Answer], tuned: Tuned, overlay: Overlay, server: Server, tell: Callable[[str], None]
) -> Reach:
    """Asks the engine with the overlay's tables, and with the files that `install-triton` would give aiter."""
    question, before = asked
    tables = {op.table.variable: table.render() for op, table in overlay.tables.items() if op.table.is_aiters}
    modules = overlay.builds.paths((before.observation.gfx, before.observation.cu_num))
    after = ask(question, Staged(tables, layer_files(tuned, server, overlay).texts, before.tree, modules), tell)
    ours = {key for table in tuned.tables.values() for key in table.by_key if key not in overlay.left_out}
    return _compared(before.observation, after, overlay.tables, ours)


def _compared(before: Observation, after: Answer, tables: Mapping[Operation, Table], ours: Collection[Key]) -> Reach:
    reach, seen = Reach(), after.observation
    for shape, found in after.found.items():
        op = op_of(shape)
        row = tables[op].lookup(seen.gfx, seen.cu_num, shape, after.tree) if op in tables else None
        if not (row and row.key in ours):
            continue
        if Path(after.files.get(op.table.variable, "")).name != staged_name(op.table.variable):
            reach.hidden.add(op.table.variable)
        elif all(row.cells.get(column, "") in found for column in op.table.kernel_columns):
            reach.hit.add(row.key)
        else:
            reach.missed.setdefault(row.key, f"aiter passes over this row in the engine's call of {shape}")
    old, new = _paths(before), _paths(seen)
    shared = {place[1:] for place in old} & {place[1:] for place in new}  # a live server's steps can differ
    for place in (place for place in {**old, **new} if place[1:] in shared or not shared):
        then, now = old.get(place, {}), new.get(place, {})
        if then.keys() != now.keys():
            words = f"{place[0] or 'a layer'} moves from {_listed(then.keys() - now)} to {_listed(now.keys() - then)}"
            shapes = {call.shape.with_batch(1) for call in (*then.values(), *now.values()) if call.shape}
            reach.moved.setdefault(f"{words}, and its two paths were not raced", set()).update(shapes)
    return reach


def _paths(observation: Observation) -> dict[tuple[str, int, bool], dict[str, SeenCall]]:
    paths: dict[tuple[str, int, bool], dict[str, SeenCall]] = {}
    for step in observation.steps:
        for call in step.calls:
            paths.setdefault((call.layer, step.tokens, step.is_decode), {})[call.described()] = call
    return paths


def _listed(paths: Collection[str]) -> str:
    return " and ".join(sorted(paths)) or "no call"
