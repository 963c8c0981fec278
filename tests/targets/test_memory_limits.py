"""A run that cannot fit is refused, under each kind of limit."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.graphs import BACKENDS, Graph

import convopt
from convopt.targets.host import cgroups

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")
MIB = 1 << 20


def widening_model():
    """Its result takes 1 MiB for each row of its input."""
    graph = Graph()
    graph.conv(graph.input(1, 1, "rows", 1024), 1, 256, 1)
    return graph.model()


def rows(count):
    return {"x": np.zeros((1, 1, count, 1024), np.float32)}


@pytest.fixture(params=[1, 2], ids=["version 1", "version 2"])
def container(request, tmp_path, monkeypatch):
    """Its own group is /pod/app/worker, of which it sees /pod. Only /pod/app sets limits."""
    top, is_first = tmp_path / "groups", request.param == 1
    (own := top / "app/worker").mkdir(parents=True)
    mount = "cgroup cgroup rw,cpu,memory" if is_first else "cgroup2 cgroup2 rw"
    (tmp_path / "mountinfo").write_text(
        f"1 0 0:1 / / rw - ext4 /dev/root rw\n2 1 0:2 /pod {top} rw shared:9 - {mount}\n"
    )
    (tmp_path / "cgroup").write_text(f"{'4:cpu,memory' if is_first else '0:'}:/pod/app/worker\n")

    def write(folder, limit, used, cached, quota):
        if is_first:
            files = {"memory.limit_in_bytes": limit or 2**63 - 4096, "memory.usage_in_bytes": used}
            files |= {"cpu.cfs_quota_us": quota or -1, "cpu.cfs_period_us": 100}
        else:
            files = {"memory.max": limit or "max", "memory.current": used}
            files["cpu.max"] = f"{quota or 'max'} 100"
        files["memory.stat"] = f"anon 1\n{'total_' * is_first}inactive_file {cached}"
        for name, text in files.items():
            (folder / name).write_text(f"{text}\n")

    write(own, None, 0, 0, None)
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    cgroups._folders.cache_clear()
    yield lambda *mebibytes, quota=None: write(own.parent, *(n * MIB for n in mebibytes), quota)
    cgroups._folders.cache_clear()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_containers_memory(container, backend):
    session = convopt.compile(widening_model(), {"x": (1, 1, 4, 1024)}, strict=True).session(
        backend
    )
    container(200, 190, 150)
    session.run(None, rows(40))
    with pytest.raises(convopt.ConvoptError, match="this process may use 200 MiB"):
        session.run(None, rows(300))
    with pytest.raises(convopt.ConvoptError, match="4096 MiB more, and 160 MiB are free"):
        session.run(None, {"x": np.broadcast_to(np.float32(0), (1, 1, 1 << 20, 1024))})
    container(200, 190, 0)
    with pytest.raises(convopt.ConvoptError, match="and 10 MiB are free"):
        session.run(None, rows(40))
    session.run(None, rows(2))


def test_a_containers_cpu_quota(container):
    container(0, 0, 0, quota=350)
    assert list(cgroups.cpu_quotas()) == [3]


def test_a_limit_on_the_address_space():
    script = """
import convopt, os, pytest, resource
from targets.test_memory_limits import BACKENDS, MIB, rows, widening_model
sessions = [convopt.InferenceSession(widening_model(), backend=name) for name in BACKENDS]
sessions[0].run(None, rows(64))
used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (used + 200 * MIB,) * 2)
for session in sessions:
    for count in (250, used // MIB + 250):
        with pytest.raises(convopt.ConvoptError, match="a run needs"):
            session.run(None, rows(count))
    session.run(None, rows(2))
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)
