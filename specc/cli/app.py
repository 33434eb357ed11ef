"""The commands, and how the process ends when one of them fails."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from specc.cli.bench import bench
from specc.cli.cache import cache
from specc.cli.compare import compare
from specc.cli.compile import compile_
from specc.cli.inspect import inspect
from specc.cli.run import run
from specc.cli.serve import serve
from specc.cli.terminal import note
from specc.cli.train import train
from specc.cli.warm import warm
from specc.runtime.errors import SpeccError
from specc.runtime.version import __version__

# Typer does not export the class, which is click's in some releases and its own in others.
_UsageError: Any = typer.BadParameter.__bases__[0]

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("compile")(compile_)
app.command()(run)
app.command()(bench)
app.command()(compare)
app.command()(train)
app.command()(warm)
app.command()(serve)
app.command()(inspect)
app.command()(cache)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"specc {__version__}")
        raise typer.Exit


@app.callback()
def _specc(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile a language model and its drafter into one speculative decoding round, and run it."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return the exit status."""
    gc.set_threshold(100_000)  # with torch and transformers loaded, each full collection is slow
    # On a busy machine, torch's threads would spin for milliseconds after each small op.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can write what the locale cannot
    try:
        status = app(args=list(arguments) or ["--help"], prog_name="specc", standalone_mode=False)
        sys.stdout.flush()
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "specc"
        return _fail(f"{error.format_message().rstrip('.')}; see `{command} --help`", status=2)
    except SpeccError as error:
        return _fail(str(error))
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except BrokenPipeError:
        _discard_output()
        return 1
    except OSError as error:
        _discard_output()
        return _fail(str(error))
    except ModuleNotFoundError as error:  # an install that only serves has no compiler
        return _fail(f"this needs {error.name}, which is missing; install specc with its dependencies")
    except MemoryError:
        return _fail("out of memory; use a smaller model, --context or --weights")
    return status or 0


def _fail(message: str, status: int = 1) -> int:
    note(f"specc: error: {' '.join(line.strip() for line in message.splitlines())}")
    return status


def _discard_output() -> None:
    """Python flushes again at exit, and would complain a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
