"""`doctor`."""

from contextlib import closing

from tuner.cli import common
from tuner.errors import SetupError
from tuner.ops.family import Family
from tuner.ops.registry import operations
from tuner.report.text import columns
from tuner.runners.local import LocalRunner, RunnerConfig


def doctor(aiter: common.Aiter = None, as_json: common.Json = False) -> None:
    """Show the device, the versions, the operations, and which families can run here."""
    from tuner.search.shipped_winners import space_warnings

    common.use_aiter(aiter)
    with closing(LocalRunner(RunnerConfig())) as runner:
        machine, gpus, families = runner.machine, runner.devices, runner.families
    faults = {name: family.unavailable() for name, family in families.items()}
    warnings = space_warnings(machine, families.values())
    data = {
        "device": {**vars(machine.device), "count": gpus},
        "versions": dict(machine.versions),
        "operations": {
            op.name: {"table": op.table.file_name, "families": [family.name for family in op.families]}
            for op in operations()
        },
        "families": {name: {"available": not fault, "reason": fault} for name, fault in faults.items()},
        "warnings": warnings,
        "aiter_error": machine.aiter_fault or None,
    }
    first, *rest = {"device": f"{gpus} x {machine.device}", "aiter": "not installed", **machine.versions}.items()
    tables = [
        columns(first, rest),
        columns(
            ("operation", "table", "variable"),
            ((op.name, op.table.file_name, op.table.variable) for op in operations()),
        ),
        columns(("family", "operation", "runs here"), ((name, f.table.op, _state(f)) for name, f in families.items())),
    ]
    common.show(as_json, data, "\n\n".join(tables))
    common.tell(warnings, "warning")
    if machine.aiter_fault:
        raise SetupError(f"{machine.aiter_fault}; python -c 'import aiter' shows where")


def _state(family: Family) -> str:
    if fault := family.unavailable():
        return "no: aiter does not import" if fault == family.machine.aiter_fault else f"no: {fault}"
    return "when --family names it" if family.is_opt_in else "yes"
