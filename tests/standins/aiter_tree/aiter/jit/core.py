import os
from functools import cache
from pathlib import Path


class _Configs:
    @cache  # noqa: B019
    def get_config_file(self, variable, name):
        return os.environ.get(variable) or Path(__file__).parents[1] / "configs" / name


AITER_CONFIGS = _Configs()
