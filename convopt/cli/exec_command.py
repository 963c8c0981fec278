"""The command that runs a Python program with convopt in onnxruntime's place."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import click

from convopt.drop_in.switch import switched_environment


@click.command(
    "exec", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}
)
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as with `python -m`.")
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def exec_program(is_module: bool, program: str, arguments: tuple[str, ...]) -> None:
    """Run a Python program, unedited, with convopt in the place of onnxruntime.

    PROGRAM is a script, or a command on the PATH that is written in Python.
    """
    if not (is_module or Path(program).exists()):
        program = shutil.which(program) or program
    command = [sys.executable, *["-m"] * is_module, program, *arguments]
    environment = switched_environment(os.environ)
    if os.name == "posix":
        os.execve(sys.executable, command, environment)
    # Windows cannot replace a process. Its console sends Ctrl+C to the child as well.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command, env=environment))
