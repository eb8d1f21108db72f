import csv
import os
from pathlib import Path


class _Configs:
    def get_config_file(self, variable, name):
        return os.environ.get(variable) or str(Path(__file__).parents[1] / "configs" / name)

    def __getattr__(self, name):
        stem = name.removeprefix("AITER_CONFIG_GEMM_").removesuffix("_FILE").lower()
        return self.get_config_file(name.removesuffix("_FILE"), f"{stem}_tuned_gemm.csv")


AITER_CONFIGS = _Configs()


def find_row(path, m, n, k):
    with open(path if os.path.exists(path) else os.devnull) as file:
        rows = {(int(row["M"]), int(row["N"]), int(row["K"])): row for row in csv.DictReader(file)}
    return next(filter(None, (rows.get((size, n, k)) for size in (m, m + -m % 16, 1 << (m - 1).bit_length()))), None)
