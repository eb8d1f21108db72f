"""Times `coverage` of many misses against a large table: python benchmarks/coverage_time.py"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

HEADER = "gfx,cu_num,M,N,K,kernelId,splitK,us,kernelName"
MISS = "[aiter] shape is M:{}, N:{}, K:{}, not found tuned config in a4w4_blockscale_tuned_gemm.csv,"


def cpu_seconds(misses: int, rows: int, directory: Path) -> float:
    """Each layer has five rows, and each miss is of a layer that has none."""
    table, log = directory / "a4w4_blockscale_tuned_gemm.csv", directory / "server.log"
    sizes = ((16 << row % 5, 64 * (row // 5 % 100 + 1), 256 * (row // 500 + 1)) for row in range(rows))
    table.write_text("\n".join([HEADER, *(f"gfx950,256,{m},{n},{k},1,0,5.0,f4gemm" for m, n, k in sizes)]))
    log.write_text(
        "\n".join(MISS.format(16, 32 + 64 * (miss % 100), 256 * (miss // 100 + 1)) for miss in range(misses))
    )
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([sys.executable, "-m", "tuner", "coverage", table, log], capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert f"{misses} missed" in done.stdout, done.stderr
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for misses, rows in ((500, 5_000), (500, 50_000), (5_000, 50_000)):
            print(f"{misses:,} misses against {rows:,} rows: {cpu_seconds(misses, rows, Path(name)):.1f} CPU s")
