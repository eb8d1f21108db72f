"""From the lines that the probe writes to an observation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from tuner.aiter.tree import AiterTree
from tuner.core.shape import Shape
from tuner.ops.engine_files import engine_family
from tuner.ops.family import FileFamily
from tuner.ops.registry import operations
from tuner.workload.models.engines import LARGEST_DECODE
from tuner.workload.models.model import model_name
from tuner.workload.observation import Observation, SeenCall, SeenStep

Record = dict[str, Any]
_TRITON_MODULE, _TRITON_LOOKUP = "aiter.ops.triton.utils.gemm_config_utils", "get_gemm_config"
_MOST_NAMED = 5


@dataclass(frozen=True)
class Answer:
    observation: Observation
    tree: AiterTree  # the aiter that the engine ran on
    engine_root: Path
    files: Mapping[str, str]  # the table that aiter took for each variable
    found: Mapping[Shape, str]  # what aiter's lookup gave for each call, and what it logged


def lookups() -> dict[str, dict[str, str]]:
    """Returns the functions to watch, as `probe.recorder.Recorder.watch` takes them."""
    watched = {_TRITON_MODULE: {_TRITON_LOOKUP: ""}}
    for lookup in filter(None, (op.sources.lookup for op in operations())):
        watched.setdefault(lookup.module, {})[lookup.name] = lookup.public
    return watched


def facts_of(records: Iterable[Record]) -> Record:
    return {name: value for record in records for name, value in record.items()}


def read_answer(records: Sequence[Record]) -> Answer:
    facts = facts_of(records)
    tree, gfx, found = AiterTree(Path(facts["aiter_root"])), facts.get("gfx", ""), {}
    parts: dict[tuple[bool, int], dict[object, list[SeenCall]]] = {}
    contested = _contested_files(records)
    for record in (record for record in (*records, *_live_steps(records)) if "calls" in record):
        steps: dict[tuple[bool, int], list[SeenCall]] = {}
        for raw in record["calls"]:
            if "experts" in raw:
                cause = "its file would configure LoRA's kernels too" if facts.get("has_lora") else ""
                call = _experts_call(raw, cause or ("another layer reads its file" * (raw["file"] in contested)))
            else:
                call = _call(raw, tree, gfx)
            if call.shape and call.path == "table" and "found" in raw:
                found[call.shape] = raw["found"]
            size = record["tokens"] or (call.shape.batch if call.shape else 0)
            is_decode = record["is_decode"] if record["tokens"] else size <= LARGEST_DECODE
            if size:
                steps.setdefault((not is_decode, size), []).append(call)
        for step, calls in steps.items():
            forms = parts.setdefault(step, {})
            forms[record.get("part")] = _merged([*forms.get(record.get("part"), ()), *_merged(calls, sum)], max)
    observation = Observation(
        name=model_name(Path(facts["model"]) / "config.json") if "model" in facts else "the model",
        architecture=facts.get("architecture", ""),
        engine=facts["engine"],
        ranks=facts.get("ranks", ""),
        versions={facts["engine"]: facts["version"], "aiter": tree.version()},
        gfx=gfx,
        cu_num=facts.get("cu_num", 0),
        notes=_notes(records, facts),
        steps=[
            SeenStep(size, not is_prefill, _merged(chain(*parts[is_prefill, size].values()), sum))
            for is_prefill, size in sorted(parts)
        ],
    )
    files = {record["variable"]: record["file"] for record in records if "file" in record}
    return Answer(observation, tree, Path(facts["engine_root"]), files, found)


def _live_steps(records: Sequence[Record]) -> list[Record]:
    """A live server does not say where a step begins, so its calls go to the step of their own batch size."""
    seen = [record for record in records if "seen" in record]
    calls = [{**record["seen"], "count": 1} for record in seen if record["by"] == seen[0]["by"]]
    return [{"tokens": 0, "calls": [call for call in calls if not call["by_engine"]]}]


def _call(raw: Record, tree: AiterTree, gfx: str) -> SeenCall:
    layer, count = raw["layer"], raw["count"]
    if "lost" in raw:
        return SeenCall(layer, count, "unknown", raw["lost"])
    if "kernel" in raw:
        return SeenCall(layer, count, "other", raw["kernel"])
    if raw["by_engine"]:
        return SeenCall(layer, count, "other", f"the engine's own use of {raw['lookup']}")
    try:
        return _triton_call(raw, gfx) if raw["lookup"] == _TRITON_LOOKUP else _table_call(raw, tree)
    except (KeyError, ValueError) as error:
        return SeenCall(layer, count, "unknown", f"this aiter's {raw['lookup']} is not understood: {error}")


def _table_call(raw: Record, tree: AiterTree) -> SeenCall:
    readers = {op: op.sources.lookup for op in operations() if op.sources.lookup}
    ops = [op for op, lookup in readers.items() if lookup.name == raw["lookup"]]
    if len(ops) > 1 and not raw["variable"]:
        raise ValueError("it is given no table that aiter has resolved")
    if not (op := next((op for op in ops if raw["variable"] in ("", op.table.variable)), None)):
        return SeenCall(raw["layer"], raw["count"], "other", f"the table of {raw['variable']}")
    shape = readers[op].shape(raw["args"], raw["call"], tree)
    return SeenCall(raw["layer"], raw["count"], "table", "", shape.stored_cells(), shape.call_cells())


def _experts_call(raw: Record, objection: str = "") -> SeenCall:
    """Returns a call of an engine's own MoE. Our results for that are kept in a table, like any others."""
    op = next(op for op in operations() if (family := engine_family(op)) and family.files.engine == raw["experts"])
    try:
        if not (objection := raw["objection"] or objection):
            return SeenCall(raw["layer"], raw["count"], "table", "", op.sources.from_launches(raw).stored_cells())
    except KeyError as error:
        objection = f"its kernel has no {error}"
    except ValueError as error:
        objection = str(error)
    return SeenCall(raw["layer"], raw["count"], "other", f"{op.label}, which we leave alone since {objection}")


def _contested_files(records: Sequence[Record]) -> set[str]:
    """Returns the engine's files that several kinds of layer read. A name holds only some of a layer's sizes."""
    readers: dict[str, set[str]] = {}
    for raw in (raw for record in records for raw in record.get("calls", ()) if "experts" in raw):
        readers.setdefault(raw["file"], set()).add(_experts_call(raw).described())
    others = {record["other_reader"] for record in records if "other_reader" in record}
    return others | {file for file, layers in readers.items() if len(layers) > 1}


def _triton_call(raw: Record, gfx: str) -> SeenCall:
    args = raw["args"]
    for family in (family for op in operations() for family in op.families if issubclass(family, FileFamily)):
        if family.looked_up_as() == args["config_name"] and not args.get("specialized_filename"):
            shape = family.called_shape(raw, gfx)
            return SeenCall(raw["layer"], raw["count"], "triton", family.name, shape.stored_cells())
    return SeenCall(raw["layer"], raw["count"], "other", f"aiter's Triton {args['config_name']}")


def _merged(calls: Iterable[SeenCall], total: Callable[[list[int]], int]) -> list[SeenCall]:
    """Returns each kind of call once."""
    alike: dict[str, list[SeenCall]] = {}
    for call in calls:
        alike.setdefault(str((call.layer, call.path, call.kernel, call.key, call.call)), []).append(call)
    return [replace(same[0], count=total([call.count for call in same])) for same in alike.values()]


def _notes(records: Sequence[Record], facts: Record) -> list[str]:
    notes = list(dict.fromkeys(record["note"] for record in records if "note" in record))
    missing = dict.fromkeys(record.get("lacks") or record.get("absent") for record in records)
    lacking = [name for name in missing if name and (name.startswith("aiter.") or "(" in name)]
    if lacking:
        some = ", ".join(lacking[:_MOST_NAMED]) + (" and more" if len(lacking) > _MOST_NAMED else "")
        notes.append(
            f"this aiter is older than {facts['engine']} {facts['version']} needs, so the server may call other "
            f"keys or not start. It lacks {some}"
        )
    if facts.get("is_pretended"):
        notes.append(
            f"a {facts['gfx']} with {facts['cu_num']} CU was pretended. The engine can choose otherwise where ROCm and "
            "its compiled packages are installed, so ask in the server's image to be sure"
        )
    return notes
