"""What each shape is worth tuning: its share of the serving time, and so the least gain that pays for a trial."""

from collections.abc import Sequence
from functools import cache

from tuner.core.machine import Device
from tuner.core.shape import next_power_of_two
from tuner.search.settings import SEARCH
from tuner.tuning import costs
from tuner.workload.models.engines import LARGEST_DECODE
from tuner.workload.requests import Request


def is_decode(request: Request) -> bool:
    return request.is_decode if request.per_step else request.shape.batch <= LARGEST_DECODE


def stakes(requests: Sequence[Request], device: Device) -> list[float]:
    """Returns each shape's share of the serving time: by a trace, or else with an equal share for each size of step.

    Sizes go by powers of two, and a prefill's counts less. The times are estimates and not trials, so that a study
    which has stopped stays so when it is opened again.
    """
    layers = {request.shape.with_batch(1): max(request.per_step, 1) for request in requests}
    traced_us = sum(request.traced_us or 0.0 for request in requests)
    steps = sum({next_power_of_two(r.shape.batch): _weight(r) for r in sorted(requests, key=is_decode)}.values())

    @cache
    def step_seconds(batch: int) -> float:
        return sum(count * costs.call_seconds(layer.with_batch(batch), device) for layer, count in layers.items())

    def share(request: Request) -> float:
        if request.traced_us:
            return request.traced_us / traced_us
        batch = next_power_of_two(request.shape.batch)
        each = costs.call_seconds(request.shape.with_batch(batch), device) / step_seconds(batch)
        return (min(request.per_step * each, 1.0) or max(each, SEARCH.least_share)) * _weight(request) / steps

    return list(map(share, requests))


def _weight(request: Request) -> float:
    return 1.0 if is_decode(request) else SEARCH.prefill_weight


def worthwhile_gain(stake: float, trial_seconds: float, quickest_seconds: float) -> float:
    """Returns the part of a shape's time that a trial has to be expected to save.

    A trial's time on the device counts against the quickest of its operation, so that a machine on which all are slow
    searches as thoroughly.
    """
    return SEARCH.price * trial_seconds / quickest_seconds / stake
