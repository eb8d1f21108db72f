"""The commands: each parses, calls and prints. They import what they need when they run, so all start at once."""

import io
import logging
import sys
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from tuner import __version__
from tuner.cli import check, compare, coverage, deploy, doctor, help, jobs, shapes, tables, tune
from tuner.support import interrupts
from tuner.support.errors import InputError, SetupError
from tuner.support.run_log import Backlog

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        print(f"{label}{record.getMessage()}", file=sys.stderr)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"aiter-tuner {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Tunes aiter's GEMM and MoE kernels, and proves that aiter launches the result.

    Exit 0 is done, 1 is a finding, 2 is bad input.
    """
    log = logging.getLogger("tuner")
    log.setLevel(logging.DEBUG)
    log.handlers = [_Stderr(logging.INFO)]


def _without_traceback(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**options: Any) -> None:
        logging.getLogger("tuner").addHandler(backlog := Backlog())
        try:
            _run(command, options)
        except typer.Exit as end:
            if end.exit_code == 1 and backlog.written_to and backlog.written_to.exists():
                print(f"The workers' output and the tracebacks are in {backlog.written_to}", file=sys.stderr)
            raise

    return run


def _run(command: Callable[..., None], options: dict[str, Any]) -> None:
    try:
        command(**options)
    except BrokenPipeError:
        raise
    except (InputError, SetupError, OSError) as error:
        cause = str(error)
        if isinstance(error, OSError) and error.strerror:
            cause = f"{error.filename or 'writing'}: {error.strerror}"
        print(f"error: {cause}", file=sys.stderr)
        raise typer.Exit(1 if isinstance(error, SetupError) else 2) from None


for _command in (
    *(tune.tune, compare.compare, deploy.verify, doctor.doctor, doctor.selftest, shapes.shapes, coverage.coverage),
    *(check.check, tables.diff, tables.merge, tables.export),
    *(deploy.deploy, deploy.install_triton, deploy.report),
    *(jobs.regen, jobs.serve, jobs.rollback),
):
    app.command(cls=help.Command)(_without_traceback(_command))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A path that is not UTF-8 is printed as it is, and a sign that the terminal lacks is spelt out.
        sys.stdout.reconfigure(errors="surrogateescape" if sys.stdout.encoding == "utf-8" else "backslashreplace")
    with interrupts.raised():
        app(prog_name="aiter-tuner")
