from contextlib import contextmanager

overrides = [None]


@contextmanager
def override_config(config):
    overrides.append(config)
    yield
    overrides.pop()
