"""The command that runs a Python program with convopt in onnxruntime's place."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import click

from convopt.drop_in.switch import switched_environment
from convopt.errors import OptionError


@click.command(
    "exec", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}
)
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as with `python -m`.")
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def exec_program(is_module: bool, program: str, arguments: tuple[str, ...]) -> None:
    """Run a Python program, unedited, with convopt in the place of onnxruntime.

    PROGRAM is a script, or a command that is written in Python or that starts Python.
    """
    start = [sys.executable, "-m", program] if is_module else _command_for(program)
    command, environment = [*start, *arguments], switched_environment(os.environ)
    try:
        if os.name == "posix":
            # Python ignores SIGPIPE, and the program would inherit that.
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            os.execve(command[0], command, environment)
        # Windows cannot replace a process. Its console sends Ctrl+C to the child as well.
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command, env=environment))
    except OSError as error:
        raise OptionError(f"{program} cannot be started: {error.strerror}") from error


def _command_for(program: str) -> list[str]:
    """Python source runs in convopt's Python, even if its first line names another."""
    path = program if Path(program).is_file() else shutil.which(program) or program
    if not (Path(path).is_file() and os.access(path, os.X_OK)):
        return [sys.executable, path]
    with Path(path).open("rb") as file:
        line = file.readline(256)
    is_python = path.endswith((".py", ".pyw", ".pyz")) or (line[:2] == b"#!" and b"python" in line)
    return [sys.executable, path] if is_python else [path]
