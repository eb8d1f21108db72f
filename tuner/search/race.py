"""The final race. A search's best time is partly luck, so the finalists meet again, in turns on one device."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from tuner.core import outcomes
from tuner.core.candidate import Candidate
from tuner.core.outcomes import Failed, Fault, Measured, Outcome
from tuner.core.statistics import MIN_GAIN, speedup
from tuner.ops import as_written
from tuner.runners import Runner
from tuner.search.settings import SEARCH
from tuner.search.study import ShapeStudy, is_final


@dataclass(frozen=True)
class Incumbents:
    """Says what serves a shape before tuning. Each keeps its place unless it is clearly beaten."""

    default: Candidate | None = None
    row: Candidate | None = None  # by aiter's table
    dispatch: Candidate | None = None  # by dispatch.csv
    configured: tuple[Candidate, ...] = ()  # by the files of families that have their own
    baseline: Candidate | None = None  # by the tables that a server reads without ours
    needs_row: bool = False  # without a row of its own, the shape would get a neighbour's and not the default

    least_gain: float = MIN_GAIN  # that counts as clear
    stock: Candidate | None = None  # by the tables that the user's variable hides
    row_is_users: bool = False  # they wrote it into our table
    as_written: Mapping[Candidate, Candidate] = field(default_factory=dict)  # for each row, aiter's public op under it

    def all(self) -> list[Candidate]:
        every = (self.row, self.dispatch, self.default, self.baseline, self.stock, *self.configured)
        return [candidate for candidate in every if candidate]

    def as_launched(self, outcomes: Mapping[Candidate, Outcome]) -> "Incumbents":
        """A row whose kernel we cannot launch ourselves is left to aiter, which may well run something for it."""

        def launched(candidate: Candidate | None) -> Candidate | None:
            outcome = outcomes.get(candidate) if candidate else None
            is_refused = isinstance(outcome, Failed) and outcome.fault is Fault.UNSUPPORTED
            return self.as_written.get(candidate, candidate) if candidate and is_refused else candidate

        return replace(self, row=launched(self.row), baseline=launched(self.baseline), stock=launched(self.stock))


@dataclass(frozen=True)
class RaceResult:
    winner: Candidate | None
    served: Candidate | None  # through aiter's table: the kernel of a row, or the default where no row is best
    configured: list[Candidate]  # the best of each family that has files of its own
    results: dict[Candidate, Outcome]  # of the race, and of the audits that failed
    incumbents: Incumbents

    def time_of(self, candidate: Candidate | None) -> Measured | None:
        outcome = self.results.get(candidate) if candidate else None
        return outcome if isinstance(outcome, Measured) else None


def final_race(
    study: ShapeStudy,
    runner: Runner,
    incumbents: Incumbents,
    fits_table: Callable[[Candidate], bool],
    places: int = SEARCH.finalists,
    may_win: Callable[[Candidate], bool] = lambda candidate: True,
) -> RaceResult:
    """Returns the verdict on a shape.

    A race that these trials and incumbents have been through already is not run again.
    """
    incumbents = incumbents.as_launched(study.outcomes)
    stored = (study.stored and study.stored.get("race")) or {"trials": None, "results": []}
    earlier = {Candidate.parse(name): outcomes.from_json(outcome) for name, outcome in stored["results"]}
    failures = {c: outcome for c, outcome in earlier.items() if isinstance(outcome, Failed)}
    results: dict[Candidate, Outcome] = {
        c: failure for c, failure in failures.items() if is_final(failure, c, incumbents.all())
    }
    is_same = stored["trials"] == study.stored_trials and stored["places"] >= places
    are_same = earlier.keys() >= set(incumbents.all()) and all(map(may_win, earlier.keys() - incumbents.all()))
    if is_same and are_same and results == failures:
        return _decide(earlier, incumbents, fits_table)

    audited: set[Candidate] = set()

    def is_sound(candidate: Candidate) -> bool:
        if candidate not in results:
            results[candidate] = study.outcomes.get(candidate) or runner.run(study.shape, candidate)
        return isinstance(results[candidate], Measured)

    def passes_audit(candidate: Candidate) -> bool:
        if is_sound(candidate) and candidate not in audited:
            audited.add(candidate)
            results[candidate] = runner.audit(study.shape, candidate) or results[candidate]
        return is_sound(candidate)

    def finalists(belongs: Callable[[Candidate], bool], places: int) -> list[Candidate]:
        chosen: list[Candidate] = []
        reach = float("inf")
        for candidate, measured in study.ranking():
            if len(chosen) == places or measured.us > reach:
                break
            if belongs(candidate) and may_win(candidate) and is_sound(candidate):
                chosen.append(candidate)
                reach = min(reach, SEARCH.within_reach * measured.us)
        return chosen

    def starters() -> list[Candidate]:
        defenders = list(filter(passes_audit, incumbents.all()))
        entrants = [*finalists(lambda _: True, places), *finalists(fits_table, places), *defenders]
        for incumbent in incumbents.configured:
            entrants += finalists(_of_family(incumbent), 1)
        return list(dict.fromkeys(entrants))

    # An entrant that fails in the race itself, or in its audit, makes room for the next in line.
    while entrants := starters():
        results |= _race(study, runner, entrants)
        if all(map(is_sound, entrants)) and all(map(passes_audit, _leaders(results, entrants, fits_table))):
            break
    results = {c: outcome for c, outcome in results.items() if c in audited or isinstance(outcome, Failed)}
    verdict = _decide(results, incumbents, fits_table)
    if study.stored and verdict.winner:
        encoded = [[str(candidate), outcomes.to_json(outcome)] for candidate, outcome in results.items()]
        study.stored.set("race", {"trials": study.stored_trials, "places": places, "results": encoded})
    return verdict


def _leaders(
    results: Mapping[Candidate, Outcome], entrants: Iterable[Candidate], fits_table: Callable[[Candidate], bool]
) -> list[Candidate]:
    """Returns the fastest entrant of each kind. No other can take a place, so only these need an audit."""
    times = {c: outcome.us for c in entrants if isinstance(outcome := results[c], Measured)}
    slowest_first = sorted(times, key=times.__getitem__)[::-1]
    return list({(c.family, bool(c.params), fits_table(c)): c for c in slowest_first}.values())


def _of_family(member: Candidate) -> Callable[[Candidate], bool]:
    return lambda candidate: candidate.family == member.family


def _race(study: ShapeStudy, runner: Runner, entrants: list[Candidate]) -> dict[Candidate, Outcome]:
    """Returns the times of all, or else the failures of those at fault."""
    times = runner.race(study.shape, entrants)
    if not isinstance(times, Failed):
        return dict(zip(entrants, times, strict=True))
    # One of them fails only now and then. Run each alone to find it; if none shows, none can be trusted.
    alone = {candidate: runner.race(study.shape, [candidate]) for candidate in entrants}
    culprits: dict[Candidate, Outcome] = {c: failure for c, failure in alone.items() if isinstance(failure, Failed)}
    return culprits or dict.fromkeys(entrants, Failed(times.fault, f"in the final race: {times.detail}"))


def _decide(
    results: dict[Candidate, Outcome], incumbents: Incumbents, fits_table: Callable[[Candidate], bool]
) -> RaceResult:
    times = {candidate: outcome for candidate, outcome in results.items() if isinstance(outcome, Measured)}

    def challenge(incumbent: Candidate | None, challengers: Iterable[Candidate | None]) -> Candidate | None:
        sound = [candidate for candidate in challengers if candidate and candidate in times]
        best = min(sound, key=lambda candidate: times[candidate].us, default=None)
        if incumbent is None or incumbent not in times:
            return best
        is_beaten = best and speedup(times[best], times[incumbent]).is_worthwhile(incumbents.least_gain)
        return best if is_beaten else incumbent

    served = challenge(incumbents.row, [c for c in times if fits_table(c)])
    if not (served and incumbents.needs_row):  # writing no row is a choice too
        served = challenge(served, [incumbents.default])
    had = incumbents.baseline
    is_settled = incumbents.row_is_users and served == incumbents.row
    if served and had in times and times[had].us < times[served].us and not is_settled:
        served = had if had != incumbents.default or not incumbents.needs_row or fits_table(had) else served
    rivals = [c for c in times if c.params and not fits_table(c) and c.family != as_written.FAMILY]
    rival = challenge(incumbents.dispatch if incumbents.dispatch in rivals else None, rivals)
    configured = [
        challenge(incumbent, [c for c in times if c.family == incumbent.family]) for incumbent in incumbents.configured
    ]
    return RaceResult(challenge(served, [rival]), served, list(filter(None, configured)), results, incumbents)
