"""Builds the modules of aiter's that the winners need and the installed one lacks, before they are proven."""

from tuner.core.outcomes import Failed
from tuner.core.table import Row
from tuner.deploy.builds import Target, rows_for
from tuner.deploy.overlay import make_overlay, overlay_before_builds
from tuner.ops.registry import op_of
from tuner.tables.built_modules import About, add_module
from tuner.tables.manifest import Status
from tuner.tuning.context import Progress, Run
from tuner.tuning.results import Results, applied, held_back


def lacking_modules(run: Run, results: Results) -> dict[Target, list[Row]]:
    """Returns those of this device that a result which ships is waiting for."""
    if not (run.server.tree and run.runner.machine.device.is_amd):
        return {}
    lacking = make_overlay(applied(run, results.values()), run.server.with_variables_unset()).builds.lacking
    return {
        target: rows
        for target, rows in lacking.items()
        if any(row.key in results and results[row.key].ships for row in rows)
    }


def build_modules(run: Run, results: Results) -> Results:
    """Adds each to the directory, or else holds back the results that wait for it."""
    results, lacking, tree = dict(results), lacking_modules(run, results), run.server.tree
    for done, (target, rows) in enumerate(lacking.items()):
        assert tree
        run.watcher(Progress("building", done, len(lacking), target.name))
        # It is made of the most rows that the server can have: ours, over the user's, the engine's and aiter's.
        overlay = overlay_before_builds(applied(run, results.values()), run.server.with_variables_unset())
        needed = rows_for(target, overlay.tables[op_of(rows[0].key.shape)], tree)
        content = run.runner.build(overlay.files(), target.name, [*rows, *needed.values()])
        if isinstance(content, Failed):
            cause = f"aiter's {target.name} could not be built with its kernel: {content}"
            results |= {r.key: held_back(results[r.key], Status.UNPROVEN, cause) for r in rows if r.key in results}
            continue
        about = About(
            **target._asdict(),
            aiter=run.server.aiter_build,
            rocm=run.server.rocm,
            kernels=tuple(sorted({module.kernel for module in needed})),
            added=tuple(sorted({module.kernel for module in needed if not module.is_stock})),
            size=len(content),
        )
        add_module(run.output.directory, about, content)
    return results
