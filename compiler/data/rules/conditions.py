"""Parse a rule's conditions into equality tests on the bits of event fields."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import tzinfo
from ipaddress import (
    IPv4Address,
    IPv4Network,
    IPv6Network,
    ip_address,
    ip_network,
    summarize_address_range,
)
from typing import NamedTuple

from attrs import frozen

from tcc.compiler.data.rules import times
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.label_rules import CaptureRules, LabelRule
from tcc.runtime.traffic.frames import SECOND_NS
from tcc.runtime.traffic.headers import TCP, UDP

SIDES = "client", "server"
PATTERN_FIELDS = "server_name", "file"
PROTOCOLS = {"icmp": 1, "tcp": TCP, "udp": UDP, "gre": 47, "esp": 50, "icmpv6": 58, "sctp": 132}
MAX_PORT = 65_535
_TIME_FIELDS = "date", "start", "end", "time_zone"
_NAME_PATTERN = re.compile(r"[\w.:*?\[\]!-]+")
_SPREADSHEET_DATE = re.compile(r"[345]\d{4}(\.\d+)?")  # in days since 1900
_RANGE_SEPARATOR = r" ?(?:-|\N{EN DASH}|\.\.) ?"


class PrefixTest(NamedTuple):
    """Holds if a field, without its `shift` lowest bits, equals `value`."""

    field: str
    shift: int
    value: int


@frozen
class ParsedRule:
    tests: list[list[PrefixTest]]  # one test of each list must hold
    patterns: dict[str, list[str]]  # by field, in lower case
    start_ns: int  # on the captures' clock
    end_ns: int  # exclusive
    assumes_zone: bool  # whether a time of it has no zone

    @property
    def has_times(self) -> bool:
        return (self.start_ns, self.end_ns) != (times.MIN_TIME_NS, times.MAX_TIME_NS)


def parse_rule(rule: LabelRule, settings: CaptureRules) -> ParsedRule:
    """Parse `rule`. Raise `TccError`, with its location, if a value is invalid."""
    conditions = rule.conditions
    try:
        tests = [
            [test for text in texts for test in _parse_condition(name, text.strip())]
            for name, texts in conditions.items()
            if name not in (*PATTERN_FIELDS, *_TIME_FIELDS)
        ]
        patterns = {
            name: [_normalize_pattern(name, text) for text in conditions[name]]
            for name in PATTERN_FIELDS
            if name in conditions
        }
        return ParsedRule(tests, patterns, *_parse_time_range(rule, settings))
    except TccError as error:
        raise TccError(f"{rule.location or f'the rule for `{rule.label}`'}: {error}") from None


def describe_rule(rule: LabelRule) -> str:
    """Describe `rule` in one line, with at most three values of each condition."""
    conditions = (
        f"{name} = {', '.join(texts[:3])}{', ...' if texts[3:] else ''}"
        for name, texts in rule.conditions.items()
    )
    return f"{rule.location + ': ' if rule.location else ''}{'; '.join(conditions)}"


def _parse_condition(name: str, text: str) -> Iterator[PrefixTest]:
    sides = [side for side in SIDES if name.startswith(side)] or SIDES
    if name == "protocol":
        yield PrefixTest(name, 0, parse_protocol(text))
    elif name.endswith("port"):
        blocks = list(_parse_ports(text))
        yield from (PrefixTest(f"{side}_port", *block) for side in sides for block in blocks)
    else:
        for version, shift, value in _parse_addresses(text):
            yield from (PrefixTest(f"{side}_ipv{version}", shift, value) for side in sides)


def parse_protocol(text: str) -> int:
    if re.fullmatch("[0-9]{1,3}", text) and int(text) < 256:
        return int(text)
    if text.lower() not in PROTOCOLS:
        raise TccError(f"unknown protocol {text!r}: use {', '.join(PROTOCOLS)} or a number to 255")
    return PROTOCOLS[text.lower()]


def _parse_ports(text: str) -> Iterator[tuple[int, int]]:
    """Yield the (shift, value) of each aligned block of a port range."""
    match = re.fullmatch(rf"([0-9]{{1,5}})(?:{_RANGE_SEPARATOR}([0-9]{{1,5}}))?", text)
    if not match or not (low := int(match[1])) <= (high := int(match[2] or low)) <= MAX_PORT:
        raise TccError(f"invalid port {text!r}: write 0 to {MAX_PORT}, or a range such as 80-89")
    for block in summarize_address_range(IPv4Address(low), IPv4Address(high)):
        yield (shift := 32 - block.prefixlen), int(block.network_address) >> shift


def _parse_addresses(text: str) -> list[tuple[int, int, int]]:
    """Return the (IP version, shift, value) of each network of an address, prefix or range."""
    networks: list[IPv4Network | IPv6Network]
    try:
        if len(ends := re.split(_RANGE_SEPARATOR, text)) == 2:
            networks = list(summarize_address_range(*map(ip_address, ends)))
        else:
            networks = [ip_network(text.strip("[]"), strict=False)]
    except (ValueError, TypeError):
        hint = "write one such as 192.0.2.1, 2001:db8::/32 or 192.0.2.1-192.0.2.9"
        raise TccError(f"invalid address {text!r}: {hint}") from None
    shifts = ((network, network.max_prefixlen - network.prefixlen) for network in networks)
    return [(item.version, shift, int(item.network_address) >> shift) for item, shift in shifts]


def _normalize_pattern(name: str, text: str) -> str:
    if name == "file":
        return text.casefold()
    pattern = text.strip().lower().removesuffix(".")
    with suppress(UnicodeError):
        if _NAME_PATTERN.fullmatch(pattern):
            return pattern if pattern.isascii() else pattern.encode("idna").decode()
    raise TccError(f"invalid server name {text!r}: write one such as *.example.com")


def _parse_time_range(rule: LabelRule, settings: CaptureRules) -> tuple[int, int, bool]:
    """Return the start, the end, and whether either is read as UTC for lack of a time zone."""
    day_text, start, end, zone_text = (rule.conditions.get(name, ("",))[0] for name in _TIME_FIELDS)
    start, end, zone_text = (
        start or day_text,
        end or day_text,
        zone_text or settings.time_zone or "",
    )
    if not (start or end):
        return times.MIN_TIME_NS, times.MAX_TIME_NS, False
    for text in filter(_SPREADSHEET_DATE.fullmatch, (start, end)):
        raise TccError(f'{text} may be a spreadsheet\'s date: write it as "2017-07-05 09:47"')
    # A zone after either time, as in 09:47 to 10:10 -03:00, applies to both.
    stated_zones = [times.find_time_zone(text) for text in (start, end) if re.search(":", text)]
    stated_zone: tzinfo | None = next(filter(None, stated_zones), None)
    zone = stated_zone or times.parse_time_zone(zone_text or None)
    day = times.parse_date(day_text) if day_text else None
    start_ns = times.parse_time(start, zone, day) if start else None
    if start_ns is not None and not day:
        day = times.parse_date(times.format_time(start_ns, zone))
    end_ns = times.parse_time(end, zone, day, is_end=True) if end else None
    if start_ns is not None and end_ns is not None and end_ns <= start_ns:
        raise TccError(f"`end` ({end}) must be after `start` ({start})")
    offset_ns = round(settings.offset_s * SECOND_NS)
    has_local_time = not all(times.find_time_zone(text) for text in (start, end) if text)
    return (
        times.MIN_TIME_NS if start_ns is None else start_ns + offset_ns,
        times.MAX_TIME_NS if end_ns is None else end_ns + offset_ns,
        has_local_time and not (stated_zone or zone_text),
    )
