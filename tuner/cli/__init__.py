"""The commands: each parses, calls and prints. They import what they need when they run, so all start at once."""

import io
import logging
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tuner import __version__
from tuner.cli import help
from tuner.support import interrupts
from tuner.support.errors import InputError, SetupError
from tuner.support.run_log import Backlog

# The file of each command, in the order of --help.
COMMANDS = {
    "tune": "tune",
    "run": "run",
    "compare": "compare",
    "verify": "deploy",
    "doctor": "doctor",
    "selftest": "doctor",
    "shapes": "shapes",
    "coverage": "coverage",
    "check": "check",
    **dict.fromkeys(("diff", "merge", "export"), "tables"),
    **dict.fromkeys(("deploy", "install-triton", "report"), "deploy"),
    **dict.fromkeys(("regen", "serve", "rollback"), "jobs"),
}
_PLAIN: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}


class _Commands(TyperGroup):
    """Imports only the command that is called; or for a mistyped one all, so that the nearest is suggested."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        for name in [cmd_name] if cmd_name in COMMANDS else COMMANDS:
            function = getattr(import_module(f"{__name__}.{COMMANDS[name]}"), name.replace("-", "_"))
            (alone := typer.Typer(**_PLAIN)).command(name, cls=help.Command)(_without_traceback(function))
            self.add_command(typer.main.get_command(alone))
        return super().get_command(ctx, cmd_name)


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    **_PLAIN,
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


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A path that is not UTF-8 is printed as it is, and a sign that the terminal lacks is spelt out.
        is_utf8 = sys.stdout.encoding.lower() == "utf-8"
        sys.stdout.reconfigure(errors="surrogateescape" if is_utf8 else "backslashreplace")
    with interrupts.raised():
        app(prog_name="aiter-tuner")
