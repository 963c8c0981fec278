"""Sessions, threads, forks, interrupts and huge arrays together, for a long time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's size from /proc")
def test_nothing_crashes_hangs_or_grows():
    seconds = float(os.environ.get("CONVOPT_TEST_SOAK_SECONDS", "600"))
    command = [sys.executable, "-m", "support.soak", str(seconds)]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, timeout=seconds + 180)
