"""What runs in the fresh process of `verify`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from tuner.aiter import jit
from tuner.aiter.imported import forget_rows
from tuner.core.candidate import Candidate
from tuner.core.outcomes import Failed, Measured
from tuner.core.settings import Settings
from tuner.core.shape import Shape
from tuner.core.statistics import speedup
from tuner.core.table import Row
from tuner.measure.bench import Wrong
from tuner.measure.device_worker import DeviceWorker, load_triton
from tuner.measure.interface import Description
from tuner.measure.proof import SLOWER, Claim, Place, Proof, ProverCalls, StepQuery, StepTimes
from tuner.measure.step_timer import StepTimer
from tuner.ops.family import Family, Launcher, TableFamily, Unsupported, available, chosen_by, default_for
from tuner.ops.operation import Launched
from tuner.ops.registry import forget_tables, op_of
from tuner.runtime.choices import Served
from tuner.runtime.router import Router

_RACES = 3  # a row counts as slower only if it loses them all


class Prover(ProverCalls):
    """This is the object in the fresh process.

    It can be made before there is anything to prove: only the first call applies the variables, opens the GPU and
    imports aiter.
    """

    def __init__(self, family_types: Sequence[type[Family]], settings: Settings) -> None:
        self._new = partial(_Deployed, family_types, settings)
        self._worker: _Deployed | None = None
        loading = load_triton()
        import_module("scipy.special")  # for the interval of a step
        loading.join()

    def _at(self, place: Place) -> "_Deployed":
        self._worker = self._worker or self._new(place)
        self._worker.enter(place.variables)
        return self._worker

    def describe(self, place: Place) -> Description:
        return self._at(place).describe()

    def prove(self, place: Place, claim: Claim) -> Proof | Failed:
        worker = self._at(place)
        return worker.measured(lambda: worker.prove(claim))

    def build(self, place: Place, module: str, rows: Sequence[Row]) -> bytes | Failed:
        worker = self._at(place)
        return worker.contained(lambda: worker.build(module, rows))

    def time_step(self, place: Place, before: Mapping[str, str], query: StepQuery) -> StepTimes | Failed:
        worker = self._at(place)
        sides = (before, place.variables)
        return worker.measured(lambda: StepTimer(worker.bench, worker.router, worker.enter, sides).time(query))


class _Deployed(DeviceWorker):
    """This is a worker that follows one set of tables at a time, as aiter does."""

    def __init__(self, family_types: Sequence[type[Family]], settings: Settings, place: Place) -> None:
        self._deployed: Mapping[str, str] = {}
        self._routers: dict[object, Router] = {}
        self._own = dict(os.environ)
        self.enter(place.variables)
        super().__init__(family_types, settings, place.gpu, place.variables)
        self._usable = available(self.families.values())

    def enter(self, variables: Mapping[str, str]) -> None:
        variables = {name: value for name, value in variables.items() if name != jit.VARIABLE}  # which cannot change
        if variables != self._deployed:
            for name in self._deployed.keys() - variables.keys():
                os.environ.pop(name, None)
                os.environ.update({name: self._own[name]} if name in self._own else {})
            os.environ.update(variables)
            forget_tables()
            self._deployed = variables

    def router(self, variables: Mapping[str, str], follows_dispatch: bool = False) -> Router:
        if (key := (follows_dispatch, *variables.items())) not in self._routers:
            self._routers[key] = Router(self.machine, self.families, variables, follows_dispatch)
        return self._routers[key]

    def prove(self, claim: Claim) -> Proof:
        shape, choice = claim.key.shape, claim.choice
        expected = chosen_by(self._usable, choice) if isinstance(choice, Row) else choice
        family, before = self.families.get(expected.family) if expected else None, dict[str, str]()
        if choice is None:
            launched = self._without_a_row(shape)
        elif family and expected and (loaded := family.loaded(shape, expected)):
            launcher, fault, before = loaded
            launched = Launched(launcher, fault or str(expected), obeys_row=not fault)
        elif claim.is_configuration and expected:
            launched = Launched(self.bind(shape, expected), str(expected), obeys_row=True)
        elif isinstance(choice, Row) and self.machine.device.is_amd:
            row = replace(choice, key=claim.key)  # whose shape has the call
            launched = op_of(shape).aiter.launched(row, self.bench.case(shape).args, self._deployed, self._usable)
        else:
            launched = self._through_runtime(shape, expected, follows_dispatch=not isinstance(choice, Row))
        proof = Proof(claim.key, claim.source, launched.kernel, doubt=launched.doubt, before=before)
        if not launched.obeys_row:
            remedy = f"; {launched.remedy}" if launched.remedy else ""
            return replace(proof, fault=f"ignored: {launched.kernel} ran instead{remedy}")
        try:
            return self._timed(proof, launched.launcher, expected, claim.may_be_slower)
        except Wrong as error:
            return replace(proof, fault=f"wrong: {error}", rel_err=error.rel_err)

    def build(self, module: str, rows: Sequence[Row]) -> bytes:
        """Returns the module, which this process has been left without, as aiter builds it for the rows."""
        shape, candidate = rows[0].key.shape, chosen_by(self._usable, rows[0])
        family = self.families[candidate.family] if candidate else None
        if not isinstance(family, TableFamily):
            raise Unsupported("its kernels cannot run here")
        family.build_module(rows, partial(op_of(shape).aiter.public(shape), *self.bench.case(shape).args))
        if not (path := jit.modules_in(Path(os.environ[jit.VARIABLE])).get(module)):
            raise Unsupported("aiter has not built it")
        return path.read_bytes()

    def _without_a_row(self, shape: Shape) -> Launched:
        router = self.router(self._deployed)
        forget_rows(op_of(shape).table.loader)  # timing one of aiter's defaults can have loaded another
        candidate, is_covered = router.tuned(shape)
        launcher = op_of(shape).aiter.public(shape) if router.asks_aiter(shape) else router.bind(shape, candidate)
        return Launched(
            launcher, "another shape's row, or aiter's own" if is_covered else "the default", obeys_row=True
        )

    def _through_runtime(self, shape: Shape, expected: Candidate | None, follows_dispatch: bool) -> Launched:
        served = Served(self.router(self._deployed, follows_dispatch), shape)
        served(*self.bench.case(shape).args)  # a kernel that raises gives way to the default here
        ran = str(served.candidate or "aiter's own choice")
        return Launched(served.launcher, ran, served.is_tuned and served.candidate == expected)

    def _timed(self, proof: Proof, launcher: Launcher, expected: Candidate | None, may_be_slower: bool) -> Proof:
        shape = proof.key.shape
        default = default_for(self._usable, shape)
        rival = self._sound(shape, default) if default != expected else None
        ours, theirs, is_slower = self._race(shape, launcher, rival)
        proof = replace(proof, us=ours.us, rel_err=ours.rel_err, default_us=ours.us if default == expected else theirs)
        if is_slower and not may_be_slower:
            return replace(proof, fault=SLOWER)
        return proof

    def _sound(self, shape: Shape, candidate: Candidate | None) -> Launcher | None:
        """Returns the candidate's launcher, unless it is wrong or raises, and so has no time to compare with."""
        if candidate is None:
            return None
        try:
            launcher = self.bind(shape, candidate)
            self.bench.check(shape, launcher)
        except Exception:
            return None
        return launcher

    def _race(self, shape: Shape, ours: Launcher, rival: Launcher | None) -> tuple[Measured, float | None, bool]:
        if rival is None:
            return self.bench.race(shape, [ours], parts=False)[0], None, False
        for _ in range(_RACES):
            mine, theirs = self.bench.race(shape, [ours, rival], parts=False)
            if not (is_slower := speedup(theirs, mine).is_worthwhile(op_of(shape).least_gain)):
                break
        return mine, theirs.us, is_slower
