from types import SimpleNamespace

_now = 0.0


def spend(us):
    global _now
    _now += us / 1e6


def install():
    from tuner.measure import timing

    def read():
        spend(0.001)
        return _now

    timing.time = SimpleNamespace(perf_counter=read, time=read, sleep=lambda seconds: spend(1e6 * seconds))
