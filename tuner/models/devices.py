"""The AMD GPUs that can be named without being present."""

from tuner.errors import InputError
from tuner.machine import Device

MI355X = Device("gfx950", 256, "MI355X", memory=288 * 2**30, warp_size=64)
_MI300X = Device("gfx942", 304, "MI300X", memory=192 * 2**30, warp_size=64)
_DEVICES = {
    "gfx950": MI355X,
    "gfx942": _MI300X,
    "mi355x": MI355X,
    "mi350x": Device("gfx950", 256, "MI350X", memory=288 * 2**30, warp_size=64),
    "mi325x": Device("gfx942", 304, "MI325X", memory=256 * 2**30, warp_size=64),
    "mi300x": _MI300X,
    "mi308x": Device("gfx942", 80, "MI308X", memory=192 * 2**30, warp_size=64),
}


def named_device(name: str | None) -> Device:
    """The device that --device names, or else an MI355X."""
    if name is not None and name.lower() not in _DEVICES:
        raise InputError(f"--device: no GPU is called {name[:40]}; there are {', '.join(_DEVICES)}")
    return _DEVICES[name.lower()] if name else MI355X
