"""Numbers as people type and read them. Parsers raise ValueError with what they expected."""

import math
import re

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_SECONDS = {"ms": 1e-3, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600}
_SECONDS |= {"hour": 3600, "d": 86400, "day": 86400, "": 1}
MAX_COUNT = 2**24
MAX_DURATION_S = 7 * 86400


def number(text: str) -> float:
    text = text.strip()
    if not re.fullmatch(rf"[+-]?{_NUMBER}", text, re.ASCII | re.I) or not math.isfinite(float(text)):
        raise ValueError("expected a number, such as 0.5")
    return float(text)


def positive(text: str) -> float:
    if (value := number(text)) <= 0:
        raise ValueError("expected a number above zero")
    return value


def non_negative(text: str) -> float:
    if (value := number(text)) < 0:
        raise ValueError("expected zero or more")
    return value


def count(text: str, least: int = 1) -> int:
    """A whole number. As for context lengths, k is 1,024 and M is 1,048,576."""
    match = re.fullmatch(r"([+-]?\d{1,12}(?:\.\d{1,6})?) ?([km]?)", text.strip().lower().replace("_", ""), re.ASCII)
    value = float(match[1]) * {"": 1, "k": 2**10, "m": 2**20}[match[2]] if match else math.nan
    if not value.is_integer():
        raise ValueError("expected a whole number, such as 512 or 4k")
    if not least <= value <= MAX_COUNT:
        raise ValueError(f"expected a whole number from {least} to {MAX_COUNT:,}")
    return int(value)


def duration_s(text: str, zero: bool = False) -> float:
    """`90`, `90s`, `250ms`, `10m`, `10 minutes`, `1h30m`, `2d`, or `1:30` as `clock` writes it."""
    rest = re.sub(r"^(\d+):([0-5]\d):([0-5]\d)$", r"\1h\2m\3s", text.strip().lower())
    rest, total, parts = re.sub(r"^(\d+):([0-5]\d)$", r"\1m\2s", rest), 0.0, 0
    while match := re.match(rf"({_NUMBER}) *([a-z]*) *", rest[:64], re.ASCII):
        unit = match[2] if match[2] in _SECONDS else match[2].removesuffix("s")
        # The 30 of "1h30" has no certain unit.
        if unit not in _SECONDS or (not unit and (parts or rest[match.end() :])):
            break
        rest, total, parts = rest[match.end() :], total + float(match[1]) * _SECONDS[unit], parts + 1
    if rest or not parts or (total == 0 and not zero):
        raise ValueError("expected a duration above zero, such as 90, 90s or 10m")
    if total > MAX_DURATION_S:
        raise ValueError("expected a duration of at most 7 days")
    return total


def share(text: str) -> float:
    """`0.05` or `5%`."""
    text = text.strip()
    value = number(text[:-1]) / 100 if text.endswith("%") else number(text)
    if not 0 <= value < 1:
        raise ValueError("expected a share from 0 to below 1, such as 0.05 or 5%")
    return value


def split_list(text: str) -> list[str]:
    for thousands, rest in re.findall(r"(?<![\d.])(?=(\d+),(\d{3})(?![\d.]))", text):
        # 8,192 is a length, but 64,512 is two.
        is_length = len(thousands) <= 3 and int(thousands + rest) % 512 == 0 and int(rest).bit_count() > 1
        if rest.startswith("0") or is_length:
            raise ValueError(
                f"commas separate values, so write {thousands}{rest} for one number, or '{thousands}, {rest}' for two"
            )
    return [item.strip() for item in text.split(",") if item.strip()] or [""]


def slo_ms(text: str) -> dict[str, float]:
    """`ttft_p95=1s,tpot_p95=100ms` as limits in milliseconds."""
    limits = {}
    for item in split_list(text):
        match = re.fullmatch(
            r"((?:ttft|tpot|itl|latency)_(?:mean|p50|p90|p95|p99)) *(?:<=|[=<:])(.*[a-z])", item.lower()
        )
        if not match:
            raise ValueError(
                "expected limits with units, such as ttft_p95=1s,tpot_p95=100ms "
                "(ttft, tpot, itl or latency; mean, p50, p90, p95 or p99)"
            )
        limits[match[1]] = duration_s(match[2]) * 1e3
    return limits


def slo_name(key: str) -> str:
    metric, statistic = key.split("_")
    return f"{statistic} {metric if metric == 'latency' else metric.upper()}"


def figure(value: float | None) -> str:
    """Three significant digits, without an exponent; a dash for what was not measured."""
    if value is None:
        return "-"
    rounded = float(f"{value:.3g}")
    decimals = 2 - math.floor(math.log10(abs(rounded))) if rounded else 0
    return f"{value:,.{min(max(decimals, 0), 6)}f}"


def size(size_bytes: float | None) -> str:
    if size_bytes is None:
        return "-"
    return f"{figure(size_bytes / 1e9)} GB" if abs(size_bytes) >= 999.5e6 else f"{figure(size_bytes / 1e6)} MB"


def millis(value_ms: float | None) -> str:
    if value_ms is None:
        return "-"
    return f"{figure(value_ms / 1e3)} s" if value_ms >= 999.5 else f"{figure(value_ms)} ms"


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def listed(words: list[str]) -> str:
    *rest, last = dict.fromkeys(words)
    return f"{', '.join(rest)} and {last}" if rest else last


def plural(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
