"""Counts and byte sizes, as people write and read them."""

import numbers
import re
from decimal import Decimal

from kvcache.errors import KVCacheError, SettingsError

_PREFIXES = "KMGT"
_SIZE = re.compile(rf"(\d+\.?\d*|\.\d+)\s*(?:([{_PREFIXES}])(I?))?B?")
_TOKENS = re.compile(r"(\d{1,3}(?:[,_]\d{3})+|\d+|\d+\.\d+(?=\s*[KM]))\s*([KM]?)")
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20}


def whole(
    name: str, value: object, least: int = 0, error: type[KVCacheError] = SettingsError, most: int | None = None
) -> int:
    """`value` as an int, if it is a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise error(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if most is not None and int(value) > most:
        raise error(f"{name} must be at most {most:,}, not {value}.")
    return int(value)


def parse_tokens(name: str, value: object) -> int:
    """A length, from 131072, "131,072", "128k" or "1M"."""
    match = _TOKENS.fullmatch(str(value).strip().upper())
    tokens = int(Decimal(match[1].replace(",", "")) * _UNITS[match[2]]) if match else 0
    if not 1 <= tokens <= 1024 * _UNITS["M"]:
        raise SettingsError(f"{name} must be from 1 to 1024M tokens, such as 131072, 128k or 1M, not {value!r}.")
    return tokens


def parse_budget(name: str, value: object) -> int | None:
    """A budget in bytes, or None for "auto". GB is 10^9 bytes and GiB is 2^30."""
    text = str(value).strip().upper()
    if text == "AUTO":
        return None
    match = _SIZE.fullmatch(text)
    if not match or (not match[2] and Decimal(match[1]) % 1):  # 0.5 is meant as a share, or lacks its unit
        raise SettingsError(f"{name} must be 'auto' or a size in bytes, such as '6GiB' or 6 << 30, not {value!r}.")
    number, prefix, binary = match.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1 if prefix else 0))


def describe(nbytes: int) -> str:
    """Such as "1.5 GiB". It rounds up, so a size quoted as needed is enough when given as a budget."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if not power:
        return f"{nbytes} B"
    return f"{ceil_div(10 * nbytes, 1024**power) / 10:.1f} {_PREFIXES[power - 1]}iB"


def compared(size: int, other: int) -> str:
    """Such as "3.7x smaller"."""
    return f"{other / size:.1f}x smaller" if size <= other else f"{size / other:.1f}x larger"


def ceil_div(value: int, unit: int) -> int:
    return -(-value // unit)


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


def power_of_two(least: int) -> int:
    """The smallest power of two that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()
