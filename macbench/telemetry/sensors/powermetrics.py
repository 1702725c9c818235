"""powermetrics' output, plist or text, live or saved.

A real sample is up to 65 kB. plistlib would take 9 ms over it, and refuses the unescaped process names that Apple
writes, so the few keys that matter are searched for instead.
"""

import codecs
import math
import os
import re
from collections.abc import Iterator

from macbench.telemetry import darwin
from macbench.telemetry.sensors.spec import INTERVAL_MS, MAX_SAMPLE_BYTES, Launch, PowerSample, Unavailable

ARGUMENTS = ["--samplers", "cpu_power,gpu_power,thermal", "-f", "plist", "-b", "0", "-i", str(INTERVAL_MS)]
PROGRAM = "/usr/bin/powermetrics"
_VALUE = re.compile(rb"\s*<(integer|real|string)>([^<]{0,80})</\1>")
_OPENING = re.compile(r"\*\*\* (Sampled|Summary) system activity .*\((\d+(?:[.,]\d+)?) ?ms elapsed\)")
_POWER = re.compile(r"(CPU|Clusters Total|GPU|ANE|DRAM) Power: +(\d+(?:\.\d+)?) ?(m?)W\s*$")
_GPU = re.compile(r"GPU (?:HW )?active (frequency|residency): +(\d*\.?\d+) ?(?:MHz|%)")
_FACTS = {"Machine model": "hw_model", "OS version": "os_build"}


def custom_program() -> str | None:
    return os.environ.get("MACBENCH_POWERMETRICS")


def launch() -> Launch:
    if custom := custom_program():
        return Launch("custom", [custom, *ARGUMENTS], PlistReader(), custom=True)
    if not darwin.is_mac():
        raise Unavailable("needs macOS")
    command = [darwin.path(PROGRAM), *ARGUMENTS]
    if os.geteuid() == 0 and not darwin.stand_in():
        return Launch("powermetrics", command, PlistReader())
    return Launch("powermetrics", [darwin.path("/usr/bin/sudo"), "-n", *command], PlistReader(), sudo=True)


class PlistReader:
    def __init__(self) -> None:
        self._buffer = bytearray()
        self.damaged = 0
        self.facts: dict[str, str] = {}

    def feed(self, data: bytes) -> Iterator[PowerSample]:
        searched = max(len(self._buffer) - 8, 0)
        self._buffer += data
        # The NUL between documents comes with the next one, so waiting for it would run a sample late.
        while (end := self._buffer.find(b"</plist>", searched)) >= 0:
            text, searched = bytes(self._buffer[:end]), 0
            del self._buffer[: end + 8]
            start = text.rfind(b"<?xml")
            self.damaged += text.count(b"<?xml", 0, max(start, 0))  # documents that were cut short
            if start >= 0 and (sample := self._sample(text[start:])):
                yield sample
        if len(self._buffer) > MAX_SAMPLE_BYTES:
            self._buffer.clear()
            self.damaged += 1

    def finish(self) -> Iterator[PowerSample]:
        self.damaged += self._buffer.count(b"<?xml")
        return iter(())

    def _sample(self, text: bytes) -> PowerSample | None:
        if re.search(rb"<key>is_delta</key>\s*<false/>", text[:1000]):
            return None  # a total since boot, or a summary of the run
        elapsed = _number(text, b"elapsed_ns")
        if not elapsed or elapsed > 1e15 or b"<key>invalid</key><true/>" in text or b"\0" in text:
            self.damaged += 1
            return None
        if not self.facts:
            self.facts = {
                name: _string(text, key) or ""
                for name, key in (("hw_model", b"hw_model"), ("os_build", b"kern_osversion"))
            }
        sample = PowerSample(round(elapsed), thermal=_string(text, b"thermal_pressure"))
        # A process list comes before these sections and has keys of the same names.
        processor, gpu = text.find(b"<key>processor</key>"), text.rfind(b"<key>gpu</key>")
        if processor >= 0:
            end = gpu if gpu > processor else len(text)
            for rail in ("cpu", "gpu", "ane", "dram"):
                millijoules = _number(text, rail.encode() + b"_energy", processor, end, last=True)
                if (
                    millijoules is None
                    and (milliwatts := _number(text, rail.encode() + b"_power", processor, end, True)) is not None
                ):
                    millijoules = milliwatts * elapsed / 1e9
                if millijoules is not None:
                    sample.joules[rail] = millijoules / 1e3
        if gpu >= 0:
            # The GPU section repeats its rail, less exactly, so that reading only completes a set of rails.
            if (
                sample.joules
                and "gpu" not in sample.joules
                and (millijoules := _number(text, b"gpu_energy", gpu)) is not None
            ):
                sample.joules["gpu"] = millijoules / 1e3
            idle, frequency = _number(text, b"idle_ratio", gpu), _number(text, b"freq_hz", gpu)
            sample.gpu_mhz = (
                (frequency / 1e6 if frequency > 1e6 else frequency) if frequency else None
            )  # MHz, despite the name
            sample.gpu_active = None if idle is None else max(1 - idle, 0.0)
        return sample


def _string(text: bytes, key: bytes, start: int = 0, end: int | None = None, last: bool = False) -> str | None:
    tag = b"<key>%s</key>" % key
    place = (text.rfind if last else text.find)(tag, start, end)
    match = _VALUE.match(text, place + len(tag)) if place >= 0 else None
    return match[2].decode(errors="replace") if match else None


def _number(text: bytes, key: bytes, start: int = 0, end: int | None = None, last: bool = False) -> float | None:
    try:
        value = float(_string(text, key, start, end, last) or "nan")
    except ValueError:
        return None
    return value if math.isfinite(value) and 0 <= value < 1e18 else None


class TextReader:
    def __init__(self) -> None:
        self._rest = ""
        self._sample: PowerSample | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.damaged = 0
        self.facts: dict[str, str] = {}

    def feed(self, data: bytes) -> Iterator[PowerSample]:
        *lines, rest = (self._rest + self._decoder.decode(data)).split("\n")
        self._rest = rest[:4096]
        for line in lines:
            yield from self._line(line[:4096])

    def _line(self, line: str) -> Iterator[PowerSample]:
        line = " ".join(line.split())  # a log pasted from a page or a mail has no-break spaces
        if "system activity" in line or "ms elapsed)" in line:
            yield from self._close()
            opening = _OPENING.search(line)
            elapsed_ms = float(opening[2].replace(",", ".")) if opening else 0
            if not 0 < elapsed_ms < 1e9:
                self.damaged += "Summary" not in line
            elif opening and opening[1] == "Sampled":  # a closing summary repeats the whole run
                self._sample = PowerSample(round(elapsed_ms * 1e6))
        elif (name := line.partition(":")[0]) in _FACTS:
            self.facts.setdefault(_FACTS[name], line.partition(":")[2].strip())
        elif sample := self._sample:
            if (power := _POWER.match(line)) and len(power[2]) < 12:
                rail = "cpu" if power[1] == "Clusters Total" else power[1].lower()
                # A second CPU line belongs to a sample whose heading was lost.
                self.damaged += rail == "cpu" and rail in sample.joules
                # GPU Power is printed twice; the first is the one that the combined figure uses.
                sample.joules.setdefault(rail, float(power[2]) * (1e-3 if power[3] else 1) * sample.elapsed_ns / 1e9)
            elif (gpu := _GPU.match(line)) and gpu[1] == "frequency":
                sample.gpu_mhz = float(gpu[2]) or None
            elif gpu:
                sample.gpu_active = float(gpu[2]) / 100
            elif name == "Current pressure level":
                sample.thermal = line.partition(":")[2].strip()

    def _close(self) -> Iterator[PowerSample]:
        if self._sample:
            yield self._sample
        self._sample = None

    def finish(self) -> Iterator[PowerSample]:
        yield from self._line(self._rest)
        yield from self._close()
