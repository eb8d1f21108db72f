"""The final race. A search's best time is partly luck, so the finalists meet again, in turns on one device."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tuner import outcomes
from tuner.candidate import Candidate
from tuner.outcomes import Failed, Measured, Outcome
from tuner.runners import Runner
from tuner.search.speedup import speedup
from tuner.search.study import ShapeStudy

FINALISTS = 3
_WITHIN_REACH = 1.15


@dataclass(frozen=True)
class Holders:
    """What serves a shape before tuning."""

    default: Candidate | None = None
    row: Candidate | None = None  # by aiter's table
    dispatch: Candidate | None = None  # by dispatch.csv

    def all(self) -> list[Candidate]:
        return [candidate for candidate in (self.row, self.dispatch, self.default) if candidate]


@dataclass(frozen=True)
class Verdict:
    winner: Candidate | None
    tabled: Candidate | None  # the best of those that the table can name; None for no row
    results: dict[Candidate, Outcome]  # of the race, and of the audits that failed

    def time_of(self, candidate: Candidate | None) -> Measured | None:
        outcome = self.results.get(candidate) if candidate else None
        return outcome if isinstance(outcome, Measured) else None


def final_race(
    study: ShapeStudy, runner: Runner, holders: Holders, fits_table: Callable[[Candidate], bool]
) -> Verdict:
    """A race that these trials and holders have been through already is not run again."""
    stored = study.stored and study.stored.get("race")
    if stored and stored["trials"] == len(study.outcomes):
        earlier = {Candidate.parse(name): outcomes.from_json(outcome) for name, outcome in stored["results"]}
        if earlier.keys() >= set(holders.all()):
            return _decide(earlier, holders, fits_table)

    results: dict[Candidate, Outcome] = {}

    def is_sound(candidate: Candidate) -> bool:
        if candidate not in results:
            outcome = study.outcomes.get(candidate) or runner.run(study.shape, candidate)
            results[candidate] = (
                isinstance(outcome, Measured) and runner.audit(study.shape, candidate)
            ) or outcome
        return isinstance(results[candidate], Measured)

    ranking = study.ranking()
    entrants = [
        *_finalists(ranking, is_sound),
        *_finalists([pair for pair in ranking if fits_table(pair[0])], is_sound),
        *filter(is_sound, holders.all()),
    ]
    results |= _race(study, runner, list(dict.fromkeys(entrants)))
    verdict = _decide(results, holders, fits_table)
    if study.stored and verdict.winner:
        encoded = [[str(candidate), outcomes.to_json(outcome)] for candidate, outcome in results.items()]
        study.stored.set("race", {"trials": len(study.outcomes), "results": encoded})
    return verdict


def _finalists(
    ranking: Iterable[tuple[Candidate, Measured]], is_sound: Callable[[Candidate], bool]
) -> list[Candidate]:
    finalists: list[Candidate] = []
    reach = float("inf")
    for candidate, measured in ranking:
        if len(finalists) == FINALISTS or measured.us > reach:
            break
        if is_sound(candidate):
            finalists.append(candidate)
            reach = min(reach, _WITHIN_REACH * measured.us)
    return finalists


def _race(study: ShapeStudy, runner: Runner, entrants: list[Candidate]) -> dict[Candidate, Outcome]:
    times = runner.race(study.shape, entrants) if entrants else []
    if not isinstance(times, Failed):
        return dict(zip(entrants, times, strict=True))
    # One of them fails only now and then. Run each alone to find it, and race the others.
    alone = {candidate: runner.race(study.shape, [candidate]) for candidate in entrants}
    culprits: dict[Candidate, Outcome] = {
        c: failure for c, failure in alone.items() if isinstance(failure, Failed)
    }
    if not culprits:
        return dict.fromkeys(entrants, Failed(times.fault, f"in the final race: {times.detail}"))
    return culprits | _race(study, runner, [candidate for candidate in entrants if candidate not in culprits])


def _decide(
    results: dict[Candidate, Outcome], holders: Holders, fits_table: Callable[[Candidate], bool]
) -> Verdict:
    times = {candidate: outcome for candidate, outcome in results.items() if isinstance(outcome, Measured)}

    def challenge(holder: Candidate | None, challengers: Iterable[Candidate]) -> Candidate | None:
        best = min(challengers, key=lambda candidate: times[candidate].us, default=None)
        if holder is None or holder not in times:
            return best
        return best if best and speedup(times[best], times[holder]).is_worthwhile else holder

    served = challenge(holders.row, filter(fits_table, times))
    if holders.row is None and holders.default in times and holders.default:
        served = challenge(served, [holders.default])  # with no row yet, writing none is a choice too
    rivals = [candidate for candidate in times if candidate.params and not fits_table(candidate)]
    rival = challenge(holders.dispatch if holders.dispatch in rivals else None, rivals)
    winner = challenge(served, [rival] if rival else [])
    return Verdict(winner, served if served and fits_table(served) else None, results)
