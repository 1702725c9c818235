"""Memory and CPU time of the engine's process tree, and of everything else."""

import contextlib
import os
import re
import sys
import time
from pathlib import Path

import psutil

from macbench.records import Reading
from macbench.telemetry import darwin

# Listing a tree walks every process on the machine, so it is done less often than reading it.
_RELIST_S = 5.0


def listening_on(port: int) -> int | None:
    """The process that serves a local port. macOS shows the sockets of one's own processes only, one at a time."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if any(c.status == psutil.CONN_LISTEN and c.laddr.port == port for c in process.net_connections("tcp")):
                return process.pid
    return None


def is_tunnel(pid: int) -> bool:
    """Whether a local port only forwards to another machine, whose energy and memory cannot be seen from here."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).name() in ("ssh", "sshd", "autossh", "kubectl", "socat", "cloudflared")
    return False


def other_runs() -> int:
    """Workers of any other macbench that is measuring now."""
    found = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if "python" in process.name().lower() and "macbench.runner.worker" in process.cmdline():
                found += process.ppid() != os.getpid()
    return found


def system_used_bytes() -> int:
    memory = psutil.virtual_memory()
    return int(memory.total - memory.available)


def swapped_bytes() -> int:
    """Swap traffic since boot. psutil's figures for macOS count every page of a mapped file too, so vm_stat is read."""
    if not darwin.is_mac():
        swap = psutil.swap_memory()
        return int(swap.sin + swap.sout)
    text = darwin.output("/usr/bin/vm_stat")
    page = re.search(r"page size of (\d+) bytes", text)
    return int(page[1]) * sum(map(int, re.findall(r"^Swap(?:ins|outs): +(\d+)", text, re.M))) if page else 0


def _pageins(pid: int) -> int:
    if sys.platform != "linux":
        return 0
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[9])


class Watcher:
    def __init__(self) -> None:
        self._self = psutil.Process()
        self._cpu_s: dict[int, float] = {}  # kept after a process has gone, so that the sum never falls
        self.watch(None)

    def watch(self, engine_pid: int | None) -> None:
        self._engine_pid, self._listed = engine_pid, -_RELIST_S

    def _relist(self) -> None:
        self._engine: list[psutil.Process] = []
        if self._engine_pid:
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(self._engine_pid)
                self._engine = [root, *root.children(recursive=True)]
        self._ours = {self._self, *self._self.children(recursive=True), *self._engine}
        self._swapped, self._listed = swapped_bytes(), time.monotonic()

    def read(self, thorough: bool = False) -> Reading:
        if thorough or time.monotonic() - self._listed > _RELIST_S:
            self._relist()
        rss, footprints, pageins = [], [], 0
        for process in self._ours:
            with contextlib.suppress(psutil.Error, OSError), process.oneshot():
                self._cpu_s[process.pid] = sum(process.cpu_times()[:2])
                if process in self._engine:
                    rss.append(process.memory_info().rss)
                    usage = darwin.usage(process.pid)
                    footprints += [usage.footprint_bytes] if usage else []
                    pageins += usage.pageins if usage else _pageins(process.pid)
        cpu = psutil.cpu_times()
        return Reading(
            t_ns=time.monotonic_ns(),
            asleep_ns=darwin.asleep_ns(),
            system_used_bytes=system_used_bytes(),
            swap_used_bytes=psutil.swap_memory().used,
            swapped_bytes=self._swapped,
            other_cpu_s=cpu.user + cpu.nice + cpu.system - sum(self._cpu_s.values()),
            harness_rss_bytes=self._self.memory_info().rss,
            thermal=darwin.thermal_pressure(),
            rss_bytes=sum(rss) or None,
            footprint_bytes=sum(footprints) or None,
            pageins=pageins if rss else None,
        )
