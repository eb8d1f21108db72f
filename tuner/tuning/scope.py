"""The families that take part in a run, and what their results depend on."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from tuner.core.candidate import Candidate
from tuner.core.machine import Machine
from tuner.core.shape import Shape
from tuner.core.table import Key
from tuner.ops import as_written
from tuner.ops.family import Family, available
from tuner.ops.registry import op_of
from tuner.search.spaces import load_spaces
from tuner.support.errors import InputError
from tuner.tuning.costs import too_large
from tuner.tuning.job import Job
from tuner.tuning.study_names import digest
from tuner.workload.requests import Refusal, Request

_STALE_WITH = ("aiter", "rocm", "cuda", "triton", "flydsl", "recording")


class Scope:
    """These are the families and search spaces of a job on one machine."""

    def __init__(self, job: Job, machine: Machine, families: Mapping[str, Family]) -> None:
        self.machine, self.families, self.is_replay = machine, families, bool(job.replay)
        self.searched = _chosen(job, families)
        # A family that is not searched can still hold a row or be the default.
        self.usable = [f for f in available(families.values()) if f in self.searched or not f.is_opt_in]
        self.spaces = {name: {} for name in families} if job.replay else load_spaces(families, job.spaces)

    def key(self, shape: Shape) -> Key:
        return Key(self.machine.device.gfx, self.machine.device.cu_num, shape)

    def screen(self, requests: Iterable[Request]) -> tuple[list[Request], list[Refusal]]:
        """Returns those that can be tuned here, and the others."""
        usable, refusals, refused_types = [], [], set()
        for request in requests:
            shape = request.shape
            lacks = (family.refusal(shape) for family in self.searched if family.does(shape))
            if lack := (not self.is_replay and (shape.unsupported() or self._unreachable(shape))) or next(
                filter(None, lacks), None
            ):
                if lack not in refused_types:
                    refusals.append(Refusal(request.origin, lack))
                refused_types.add(lack)
                continue
            cause = None if self.is_replay else shape.fault() or too_large(shape, self.machine.device)
            if not cause and not any(family.does(shape) for family in self.searched):
                cause = f"none of the chosen families does {op_of(shape).label}"
            if cause:
                refusals.append(Refusal(request.origin, f"{shape}: {cause}"))
            else:
                usable.append(request)
        return usable, refusals

    def _unreachable(self, shape: Shape) -> str | None:
        """Says why no row can be given to the engine or to this aiter's public op, and be seen to be taken."""
        op, tree = op_of(shape), self.machine.aiter
        if (able := [f for f in self.families.values() if f.does(shape)]) and not available(able):
            return f"{op.label} cannot be tuned here: {able[0].unavailable()}"
        lookup, is_tabled = op.sources.lookup, any(f.in_aiter and f.does(shape) for f in self.searched)
        if tree and lookup and is_tabled and not tree.capabilities.has_lookup(op.table.loader, lookup.name):
            return f"it is unknown how this aiter looks up the rows of {op.table.file_name}, so none can be proven"
        return None

    def candidates(self, shape: Shape) -> dict[Family, list[Candidate]]:
        return {f: list(f.candidates(shape, self.spaces[f.name])) for f in self.searched if f.does(shape)}

    def fits_table(self, candidate: Candidate) -> bool:
        """Tells whether a row may name it."""
        if candidate.family == as_written.BORROWED:
            return True
        family = self.families.get(candidate.family)
        return bool(family and candidate.params and family.fits_table)

    def conditions(self, shape: Shape) -> dict[str, str]:
        spaces = {family.name: self.spaces[family.name] for family in self.searched if family.does(shape)}
        versions = {name: self.machine.versions[name] for name in _STALE_WITH if name in self.machine.versions}
        own = {name: value for f in self.searched if f.name in spaces for name, value in f.conditions().items()}
        if call := shape.call_cells():
            own["call"] = " ".join(f"{name}={value}" for name, value in call.items())
        return {"device": self.machine.device.name, **versions, **own, "search space": digest(spaces)}


def _chosen(job: Job, families: Mapping[str, Family]) -> list[Family]:
    """Returns the families that the job names; or else all that can run, the opt-in ones only with --aiter-triton."""
    chosen = [] if job.families else [f for f in available(families.values()) if not f.is_opt_in]
    for pattern in job.families or (["aiter_triton_*"] if job.aiter_triton else []):
        named = [family for name, family in families.items() if fnmatchcase(name, pattern.lower())]
        if not named:
            raise InputError(f"no family is called {pattern}; there are {', '.join(families)}")
        if not available(named):
            raise InputError(f"{named[0].name} cannot run here: {named[0].unavailable()}")
        chosen += available(named)
    return [family for family in families.values() if family in chosen]
