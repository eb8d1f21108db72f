"""Every number that steers the search, with its reason.

`benchmarks/fit.py` works out those that are marked as fitted. The others are chosen, and `benchmarks/ablation.py` shows
what each mechanism pays.
"""

from dataclasses import dataclass


@dataclass
class SearchSettings:
    """A lag is the logarithm of a candidate's time over the best of its group. The surrogate models lags."""

    # How many trials a shape gets without --trials.
    base_trials: int = 80  # at the most; the stopping rule seldom goes so far
    trials_per_family: int = 16  # more, for each family that is sampled
    few_candidates: int = 64  # a shape that has no more tries them all
    enumerable: int = 200  # and so does a family that needs no compiling and has no more than this
    hopeless: int = 16  # wrong results of a family without a sound one, after which it is broken and not unlucky
    borrowed_rows: int = 16  # of the nearest shapes, whose kernels no catalogue lists. Each may have to compile.
    screening_s: float = 10  # for a glance at each of the thousands of hipBLASLt's solutions for a shape

    # When a search stops.
    price: float = 1e-5  # the part of the serving time that a quick trial has to be expected to save
    prefill_weight: float = 0.2  # a server runs more decode steps than prefills
    least_share: float = 0.05  # of its step, for a shape of a list or a log, which do not say how often it runs
    least_gain: float = 1.01  # a smaller step is within the timer's noise, and no sign that more is to come
    luck: float = 0.02  # the gain that no model foresees, before the counts of trials and of fruitless ones divide it
    first_trials: int = 5  # that any search takes, for the model to find its way and for the winners of neighbours
    doubt: float = 1.3  # fitted: how much further off the model's predictions are than it thinks

    # Where the time goes under --time-budget.
    screening_share: float = 0.2  # at the most, since most winners are of other families
    glance: int = 8  # trials, which find most of a shape's gain
    first_look: int = 4  # trials for every shape, since its worth is unknown before

    # What is expected before any trial.
    # Fitted: the softened lag that each of `Features.signs` means, in their order.
    slopes: tuple[float, ...] = (0.62, 0.13, 0.31, 0.13, 0.12, 0.12, 0.11, 0.19, 0.15, 0.12, 0.14)
    prior_slope: float = 0.2  # and that a kernel's unlikeness to earlier winners means
    slopes_weight: float = 8  # of those, against the slopes that the trials show
    resident_blocks: int = 3  # that a compute unit holds at once
    pipeline_steps: int = 8  # along K, which fill a pipeline
    warp_outputs: tuple[int, int] = (512, 2048)  # with fewer a warp idles, and with more it runs short of registers
    roomy_buffers: int = 2**16  # elements in all the stages of a block's pipeline
    launch_elements: int = 2**24  # of weights, which take about as long to read as one more launch takes
    favourites: int = 3  # of the prior, each with other tiles, which a shape that may stop early tries first
    guessed_trials: int = 4  # of the whole run. A model that starts sooner settles on its first luck.
    sharpness: float = 20  # of their draw, which favours the promising and still differs by seed

    # The surrogate.
    failure_lag: float = 0.6  # not more, since the best tile is often the largest that does not fail
    softening: float = 0.5  # lags much larger than this look alike, so that hopeless candidates do not shape the model
    scouts: int = 4  # first trials of a group under --trials, which keep away from all that was tried
    all_scouts: int = 100  # of a run, after which little is left to keep away from
    last_trials: int = 6  # of a budget, which can no longer follow up what they find
    last_doubt: float = 0.65  # so the weight of the model's doubt falls to this over them
    borrow_every: int = 6  # trials, one of which is a similar shape's winner. It pays where a shape has a history.
    neighbours: int = 8  # whose last winners a shape that stops early is offered

    # What a kernel that is not compiled yet costs, in trials.
    compile_cost: float = 4.0  # compiling takes longer than timing
    compile_cost_in_trials: float = 0.2  # under --trials, where time counts less
    compile_cost_under_way: float = 100.0  # where it is being compiled already, or would wait for a compiler
    timing_slots: int = 3  # of each GPU, which are kept for compiled kernels so that it does not wait

    # The prior, from other shapes' winners. `benchmarks/prior.py` fits these to aiter's rows.
    size_distance: float = 0.5  # between two shapes, for each doubling of a size
    product_distance: tuple[float, ...] = (0.5, 0.25, 1.0, 0.5)  # and of a stage's m, n, k and groups
    type_distance: float = 0.71  # for each type that differs
    device_distance: float = 1.0
    vote_reach: float = 1.67  # a vote's weight is (reach + distance) to the power of -fall
    vote_fall: float = 2.86
    field_reach: float = 1.4  # and likewise for the number of fields in which two kernels differ
    field_fall: float = 4.0
    division_fall: tuple[float, ...] = (1.0, 0.83, 0.07)  # of its logarithm, for a doubling in each of `division`

    # The final race.
    finalists: int = 3  # the best trial is partly luck, and the true best is nearly always among these
    within_reach: float = 1.15  # noise does not explain a larger gap

    # Bounds on the work for one trial, however many shapes and candidates there are.
    refit_growth: float = 1.3  # of the trials, between two fits
    fitted_groups: int = 40
    fitted_trials: int = 400
    consulted_trials: int = 240
    watched_groups: int = 16  # the most similar, whose trials in flight count as begun
    pool: int = 1000  # candidates that are scored
    voters: int = 200
    history: int = 20  # of an earlier group, its best trials and as many of the rest


SEARCH = SearchSettings()
