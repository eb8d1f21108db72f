"""The time and the memory that `shapes` takes for a large trace, made of one layer's events over and over.

python benchmarks/traces.py [GIGABYTES]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time


def events(number: int) -> list[dict[str, object]]:
    """Returns no more than torch's profiler writes, so that a byte holds as many events as it can."""
    start, inputs = (
        100 * number,
        {"Input Dims": [[1 + number % 512, 4096], [1280, 4096]], "Input type": ["c10::BFloat16"] * 2},
    )
    described = (
        ("cpu_op", "aiter::gemm_a16w16", start, inputs),
        ("cuda_runtime", "hipModuleLaunchKernel", start + 5, {"correlation": number, "kernel": "gemm"}),
        ("kernel", "gemm", start + 9, {"correlation": number}),
    )
    return [
        {"ph": "X", "cat": c, "name": n, "pid": 1, "tid": 1, "ts": ts, "dur": 20, "args": a}
        for c, n, ts, a in described
    ]


def main(gigabytes: float) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        size, count = file.write('{"traceEvents": [{}'), 0
        while size < gigabytes * 1e9:
            size, count = size + file.write("," + json.dumps(events(count))[1:-1]), count + 1
        print("]}", file=file, flush=True)
        began = time.monotonic()
        subprocess.run([sys.executable, "-m", "tuner", "shapes", file.name], check=True, capture_output=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
    print(f"{size / 1e9:.1f} GB, {3 * count:,} events: {time.monotonic() - began:.0f} s and {peak} MB")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 1.0)
