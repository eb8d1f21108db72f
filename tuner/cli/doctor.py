"""`doctor`."""

from pathlib import Path

from tuner.cli import common
from tuner.report.text import columns
from tuner.tuning.job import Job
from tuner.tuning.start import open_runner


def doctor(aiter: common.Aiter = None, as_json: common.Json = False) -> None:
    """Show the device, the versions, and which families can run here."""
    common.use_aiter(aiter)
    with open_runner(Job(Path())) as runner:
        machine, gpus = runner.machine, runner.devices
        faults = {name: family.unavailable() for name, family in runner.families.items()}
        asked = {name for name, family in runner.families.items() if family.is_opt_in}
    states = {
        name: f"no: {fault}" if fault else "with --aiter-triton" if name in asked else "yes"
        for name, fault in faults.items()
    }
    facts = {"device": f"{gpus} x {machine.device}", "aiter": "not installed", **machine.versions}
    data = {
        "device": {**vars(machine.device), "count": gpus},
        "versions": dict(machine.versions),
        "families": {name: {"available": not fault, "reason": fault} for name, fault in faults.items()},
    }
    first, *rest = facts.items()
    common.show(as_json, data, f"{columns(first, rest)}\n\n{columns(('family', 'runs here'), states.items())}")
