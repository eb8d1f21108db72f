"""Stand-ins for what the tests cannot have: an AMD GPU, aiter's native code, faulty kernels and failing GPUs.

Their times are made up, and come from a clock that only they advance, so no test depends on real speed.
"""

import importlib.util
import os
import sys
from pathlib import Path

HERE = Path(__file__).parent
AITER_TREE = HERE / "aiter_tree"


def environment(kind, aiter=None, **more):
    """For a process, and all that it starts, in which `install` runs first."""
    path = [HERE / "site", HERE.parent, HERE.parents[1], aiter, os.environ.get("PYTHONPATH")]
    clean = {name: value for name, value in os.environ.items() if not name.startswith("AITER_")}
    clean["PATH"] = f"{HERE / 'bin'}{os.pathsep}{clean['PATH']}"
    return {**clean, "PYTHONPATH": os.pathsep.join(str(p) for p in path if p), "STANDIN": kind, **more}


def device():
    """The gfx and CU count that are pretended. STANDIN_DEVICE=gfx942:304 or gfx942:80 chooses another than gfx950."""
    gfx, cu_num = os.environ.get("STANDIN_DEVICE", "gfx950:256").split(":")
    return gfx, int(cu_num)


def after_import(name, action):
    class Finder:
        def find_spec(self, wanted, path, target=None):
            if wanted != name:
                return None
            sys.meta_path.remove(self)
            if not (spec := importlib.util.find_spec(name)):
                return None
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (run(module), action(module))
            return spec

    sys.meta_path.insert(0, Finder())


def install(kind):
    if kind == "toy":
        after_import("tuner.ops.registry", _only_the_toy)
    elif kind and kind != "engines":
        after_import("tuner.kernels.device", _pretend_the_device)
        after_import("tuner.ops.gemm.identification", _pretend_a_profiler)
    packages = os.environ.get("STANDIN_ENGINES", "")
    if kind == "engines" or (packages and not packages.startswith(f"{sys.prefix}/")):  # not where an engine is asked
        from standins import engine_natives

        sys.path += filter(None, [packages])  # behind our own, whose torch and Triton count
        engine_natives.install()
    if kind == "gfx950":
        after_import("tuner.kernels.quantise", _quantise_in_torch)
    if kind == "real_aiter":
        from standins import real_aiter

        real_aiter.install()


def _only_the_toy(registry):
    from standins.toy import Toy

    for op in registry.operations():
        op.families = (Toy,) if op.table is Toy.table else ()


def _quantise_in_torch(module):
    """The interpreter would take most of a trial. test_kernels.py holds that the two give the same bytes."""
    from tuner.quant import mxfp4

    interpreted = module.quantise_activations

    def quantise(x, scaled=True, shuffled=True, **options):
        if options or not scaled:
            return interpreted(x, scaled, shuffled, **options)
        values, scales = mxfp4.quantise(x)
        return values, mxfp4.shuffle_scales(scales) if shuffled else scales

    module.quantise_activations = quantise


def _pretend_a_profiler(identification):
    from standins import natives

    identification.kernel_names = natives.profiled


def _pretend_the_device(module):
    from standins import clock
    from tuner.core.machine import Device

    module.detect_device = lambda: Device(*device(), "stand-in", "cpu", 2**34, warp_size=64)
    clock.install()
