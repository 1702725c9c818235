"""Child processes that cannot outlive macbench."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

# Waits on a pipe that only macbench holds open, so it wakes even when macbench gets SIGKILL.
_GUARD = 'read _; kill -s TERM -- "$1" && sleep 2 && kill -s "$2" -- "$1"; [ -z "$3" ] || rm -rf -- "$3"'


class Child:
    """A program in a process group of its own, watched by a guard that ends the group if macbench dies.

    The guard then deletes the `scratch` folder too, which may hold a copy of the model.
    """

    def __init__(self, command: Sequence[str], *, sudo: bool = False, scratch: str = "", **popen: Any) -> None:
        # A new group rather than a new session: sudo ties a cached password to the terminal.
        popen.setdefault("stdin", subprocess.DEVNULL)
        self.process: subprocess.Popen[bytes] = subprocess.Popen(command, process_group=0, **popen)
        # SIGKILL would end sudo and orphan its root child; on SIGALRM sudo kills that child itself.
        self._target = self.process.pid if sudo else -self.process.pid
        self._last_resort = signal.SIGALRM if sudo else signal.SIGKILL
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "macbench-guard", str(self._target), self._last_resort.name[3:], scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def stop(self, patience_s: float = 3.0) -> None:
        if self._guard.returncode is not None:
            return
        # The second signal also goes out after a clean exit, for helpers that the program left in its group.
        for number, wait_s in ((signal.SIGTERM, patience_s), (self._last_resort, 5.0)):
            if self._target < 0 or self.process.poll() is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(self._target, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(wait_s)
        self._guard.kill()
        self._guard.communicate()

    def fate(self) -> str:
        """How the program ended, in words."""
        try:
            code = self.process.wait(2)
        except subprocess.TimeoutExpired:
            return "closed its output"
        return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
