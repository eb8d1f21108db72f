"""vLLM's Triton MoE with our files, against the files that vLLM ships and against its default. It needs vLLM.

python benchmarks/engine_moe.py DIRECTORY [--layer NAME]... [--sizes 1,16] [--sweep 12] [-- FLAGS OF tune]

Each layer is tuned by the command, with an empty Triton cache, in a copy of vLLM that lacks every file of these layers.
All three sides are then timed in turns, with cold weights, as vLLM's loader configures them.
Where vLLM's compiled extension is absent, set STANDIN=engines and PYTHONPATH=tests/standins/site:tests.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import time
from functools import partial
from importlib import invalidate_caches
from pathlib import Path
from statistics import fmean, geometric_mean

from tuner.core.settings import Settings
from tuner.deploy.delivery import delivered
from tuner.kernels.device import describe_machine
from tuner.measure.bench import Bench
from tuner.ops.engine_files import VLLM
from tuner.ops.engine_moe.engines import engine
from tuner.ops.engine_moe.family import VllmMoe
from tuner.ops.engine_moe.shape import FP8_BLOCK, FP8_TENSOR, VllmShape
from tuner.ops.family import Launcher
from tuner.search.spaces import load_spaces

LAYERS = {
    "qwen3-30b-tp2": VllmShape(1, 2048, 384, 128, 8),
    "mixtral-tp8": VllmShape(1, 4096, 1792, 8, 2),
    "mixtral-fp8-tp4": VllmShape(1, 4096, 3584, 8, 2, FP8_TENSOR),
    "qwen3.5-35b-tp2": VllmShape(1, 2048, 256, 256, 8),
    "qwen3.5-122b-fp8-tp1": VllmShape(1, 3072, 1024, 256, 8, FP8_BLOCK, 128),
    "tiny": VllmShape(1, 128, 64, 4, 2),  # for the CPU
}
SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
SWEPT = 1152  # configurations that vLLM's tuner tries at each size


def without_their_files(root: Path, copy: Path) -> None:
    """Makes a copy of vLLM out of links. The loader is a real file, since it looks for the others beside itself."""
    hidden = (f"E={layer.experts},N={layer.intermediate},*" for layer in LAYERS.values())
    shutil.copytree(root / "vllm", copy / "vllm", ignore=shutil.ignore_patterns(*hidden), copy_function=os.symlink)
    (copy / VLLM.sources[0]).unlink()
    shutil.copy2(root / VLLM.sources[0], copy / VLLM.sources[0])
    invalidate_caches()


def use_cache_of(out: Path) -> None:
    os.environ["TRITON_CACHE_DIR"] = f"{out}-cache"


def tune(shapes: list[VllmShape], out: Path, flags: list[str]) -> float:
    use_cache_of(out)
    started = time.monotonic()
    command = [sys.executable, "-m", "tuner", "tune", *map(str, shapes), "--out", str(out), *flags]
    subprocess.run(command, check=False)
    return time.monotonic() - started


def through_the_loader(family: VllmMoe, shape: VllmShape, folder: str) -> Launcher:
    """A graph holds only the launches, so reading the folder is not timed."""
    launcher = family.bind(shape, family.default(shape))

    def run(*tensors: object) -> object:
        with engine("vllm").reading(folder):
            return launcher(*tensors)

    return Launcher(run, launcher.arithmetics)


def race(bench: Bench, family: VllmMoe, shapes: list[VllmShape], folders: dict[str, str]) -> None:
    print(f"| Tokens | {' | '.join(f'{side}, us' for side in folders)} |\n|{'---:|' * (1 + len(folders))}")
    times: dict[str, list[float]] = {side: [] for side in folders}
    for shape in shapes:
        raced = bench.race(shape, list(map(partial(through_the_loader, family, shape), folders.values())))
        for side, measured in zip(folders, raced, strict=True):
            times[side].append(measured.us)
        print(f"| {shape.tokens} | {' | '.join(f'{measured.us:.1f}' for measured in raced)} |")
    for side in list(folders)[:-1]:
        ratios = [theirs / ours for theirs, ours in zip(times[side], times["ours"], strict=True)]
        print(f"Against {side}: {geometric_mean(ratios):.3f}x in geometric mean, and {min(ratios):.3f}x at the least.")


def sweep_seconds(bench: Bench, family: VllmMoe, shapes: list[VllmShape], count: int) -> float:
    """Estimates an exhaustive sweep on one GPU from a sample, each of which is compiled and tried at every size."""
    listed = family.candidates(shapes[-1], load_spaces({family.name: family})[family.name])
    seconds = []
    for candidate in random.Random(0).sample(listed, count):
        started = time.monotonic()
        for shape in shapes:
            for call in 10 * bench.cold_calls(shape, family.bind(shape, candidate))[:1]:
                out = call()
            out.cpu()
        seconds.append(time.monotonic() - started)
    return SWEPT * fmean(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=lambda text: Path(text).resolve())
    parser.add_argument("--layer", action="append", choices=LAYERS)
    parser.add_argument("--sizes", type=lambda text: list(map(int, text.split(","))), default=SIZES)
    parser.add_argument("--sweep", type=int, default=12, help="configurations from which the sweep is estimated")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, root = parser.parse_args(sys.argv[1:end]), VLLM.root()
    if not root:
        sys.exit("vLLM is not installed")
    without_their_files(root, copy := args.directory / "hidden")
    sys.path.insert(0, str(copy))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(copy), os.environ.get("PYTHONPATH"))))

    wanted = {name: list(map(LAYERS[name].with_batch, args.sizes)) for name in args.layer or list(LAYERS)[:-1]}
    seconds = {name: tune(shapes, args.directory / name, sys.argv[end + 1 :]) for name, shapes in wanted.items()}
    machine = describe_machine()  # only now, since a second process on the GPU would disturb the tuning
    family, bench = VllmMoe(machine), Bench(machine, Settings(seed=7))
    for name, shapes in wanted.items():
        print(f"\n{name}, {shapes[0].layer} on {machine.device}: tuned in {seconds[name]:.1f} s")
        use_cache_of(args.directory / name)
        folders = {"the default": str(args.directory)}
        if (root / VLLM.home / engine("vllm").names(shapes[0])[0]).is_file():
            folders["vLLM's file"] = str(root / VLLM.home)
        with delivered(args.directory / name, None, os.environ, args.directory / "overlays") as (delivery, _):
            print(f"{delivery.rows} sizes are in our file; left out: {delivery.left_out or 'none'}")
            race(bench, family, shapes, {**folders, "ours": delivery.variables.get(VLLM.variable, str(args.directory))})
        if args.sweep:
            use_cache_of(args.directory / f"{name}-sweep")
            swept = sweep_seconds(bench, family, shapes, args.sweep)
            print(f"A sweep would take {swept:,.0f} s by a sample of {args.sweep}: {swept / seconds[name]:.0f}x ours.")


if __name__ == "__main__":
    main()
