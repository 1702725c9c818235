"""The one way to the disk, so that nothing private gets there."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from macbench.backends.gpu_driver import is_watchdog
from macbench.base.text import scrub, scrubbed
from macbench.core import codes
from macbench.core.findings import Finding
from macbench.core.progress import Progress
from macbench.core.records import Done, Ended, Ending, Event, FidelityRecord, Noted, Prepared, Status, TrialRecord
from macbench.core.store import TrialWriter, write_json


class Recorder:
    def __init__(self, folder: Path, secrets: Sequence[str], progress: Progress) -> None:
        self._folder, self._secrets, self._progress = folder, secrets, progress
        self.writer: TrialWriter | None = None
        self.last_done: Done | None = None
        self._met_watchdog = False

    def begin(self, record: TrialRecord) -> TrialWriter:
        if weights := record.weights:
            record.weights = replace(weights, path=Path(weights.path).name)
        self.writer = TrialWriter(self._folder, scrubbed(record))
        return self.writer

    def store(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Done):
                self._met_watchdog |= is_watchdog(event.error)
                event.error, self.last_done = event.error and self._clean(event.error), event
                event.model = event.model and self._clean(event.model)
            elif isinstance(event, Prepared):
                event.info = scrubbed(event.info, self._secrets)
        if self.writer:
            self.writer.events(events)
        self._progress.records(events)

    def note(self, finding: Finding) -> None:
        self._progress.warn(finding)
        self.store([Noted(replace(finding, message=self._clean(finding.message)))])

    def end(self, status: Status, reason: str | None, log: str) -> None:
        # It comes as a request's error, as an exception, or in the last words of a process that aborts.
        if self._met_watchdog or is_watchdog(reason) or is_watchdog(log):
            self._met_watchdog = False
            self.note(codes.GPU_WATCHDOG.of("macOS's watchdog stopped GPU work that was holding up the display."))
        writer, self.writer = self.writer, None
        assert writer
        if log:
            writer.append("worker.log", self._clean(log).encode())
        writer.events([Ended(status, reason and self._clean(reason))])

    def fidelity(self, record: FidelityRecord) -> None:
        record.findings = [replace(finding, message=self._clean(finding.message)) for finding in record.findings]
        write_json(self._folder / "quality.json", record)

    def ending(self, ending: Ending) -> None:
        write_json(self._folder / "ending.json", ending)

    def _clean(self, text: str) -> str:
        return scrub(text, self._secrets)
