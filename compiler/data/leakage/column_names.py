"""Classify a column by its name, in the spellings of the common flow exporters."""

import re

from tcc.compiler.data.audit import LeakKind

_ENDPOINT = "(l4|ipv4|ipv6|ip|tcp|udp|id)? ?(s|d|ds|src|dst|source|dest|destination|client|server)"
_IDENTIFIER_NAMES: tuple[tuple[LeakKind, str], ...] = (
    ("index", r"index|idx|no|seq|row( number| num| no)?|unnamed( \d+)+|index level \d"),
    ("index", r"frame number|(tcp|udp) stream"),
    ("id", r"(.* )?(id|uid|uuid|guid)|flowid"),
    ("address", rf"({_ENDPOINT} ?)?(ip|mac|addr|address|port|oui)( addr| address| num| number)?"),
    ("address", r"id (orig|resp) [hp]|(ip|port|mac) (src|dst)"),
    ("time", r"ts|time|[sl]time|date|datetime|day|hour|(.* )?time ?stamp( .*)?|frame time.*"),
    ("time", r"(start|end|capture) ?time|(.* )?(first|last) (seen|switched)( ms)?"),
)
_PORT_ENDPOINT = (
    "src|dst|source|dest|destination|client|server|cli|srv|orig|resp|local|remote|in|out"
)
_PORT_PREFIX = (
    f"{_PORT_ENDPOINT}|s|d|ds|c|original|reply|from|to|inner|outer|nat|napt|post|pre|xlate|translated"
    "|tran|mapped|l4|tcp|udp|sctp|transport|ip|id|flow|conn|service|target|peer"
)
_PORT_SUFFIX = f"{_PORT_ENDPOINT}|[ab12]|num|number|no"
_PORT_NAME = re.compile(rf"(({_PORT_PREFIX}) ?){{0,5}}(port|prt|pt)( ?({_PORT_SUFFIX}))?")
_NOT_PORT_NAMES = ("pt", "prt", "transport")  # a payload type, and protocols
_PORT_ABBREVIATION = re.compile(r"[nx]?[sd]p")  # nfdump's, with and without NAT
_QUANTITY = re.compile(
    r"byte|octet|packet|pkt|arrival"
    r"|\b[sd]?(len|size|dur|rate|ttl|win|count|cnt|iat|rtt|jit|load|loss|entropy|wire|throughput)"
    r"|\b(idle|active|mss|ct|num|min|max|mean|avg|std|var|ratio|total|sum|distinct|unique)\b"
)
_PROTOCOL_FIELD = re.compile(
    r"flag|flgs?\b|proto"
    r"|\b(service|state|history|port|version|cipher|tos|dscp|tcp|udp|tls|syn|ack|fin|rst|psh|urg"
    r"|dir|direction|method|opcode|[qr]code|qtype|local (orig|resp))\b"
    r"|^(ip|ipv6|eth|arp|icmp|http|dns|ssl|mqtt|modbus|mbtcp|coap) "
)
_LABEL_WORD = re.compile(
    r"label|categor|attack|malicious|malware|anomal|threat|verdict"
    r"|\b(class\d?|cat|target|family|y|truth|outcome)\b"
)
_HEADER_LABEL = re.compile(r"\b(flow ?label|mpls|flabel)")  # IPv6's and MPLS's
_APPLICATION_NAME = re.compile(r"(ndpi |l7 )?app(lication)?( name)?|(ndpi|l7) ?proto(col)?( name)?")


def split_words(name: str) -> list[str]:
    """Split `name` into lower-case words: both 'SrcAddr' and 'src_addr' give ["src", "addr"]."""
    spaced_name = re.sub("(?<=[a-z])(?=[A-Z][a-z]|I[PD])", " ", name)
    return re.findall(r"[^\W_]+", spaced_name.lower())


def get_identifier_kind(name: str) -> LeakKind | None:
    words = _normalize_name(name)
    if _PORT_NAME.fullmatch(words) and words not in _NOT_PORT_NAMES:
        return "address"
    return next((kind for kind, pattern in _IDENTIFIER_NAMES if re.fullmatch(pattern, words)), None)


def may_name_port(name: str) -> bool:
    """Return whether `name` suggests a port, which the column's values must then confirm."""
    words = _normalize_name(name)
    has_port_word = re.search(r"\b(s|d|src|dst|dest)?port\b", words) and not is_quantity(name)
    return bool(has_port_word or _PORT_ABBREVIATION.fullmatch(words))


def is_quantity(name: str) -> bool:
    """Return whether the column `name` denotes a count, a size, a duration or a statistic."""
    return bool(_QUANTITY.search(_normalize_name(name)))


def is_traffic_property(name: str) -> bool:
    return is_quantity(name) or bool(_PROTOCOL_FIELD.search(_normalize_name(name)))


def has_label_word(name: str) -> bool:
    words = _normalize_name(name)
    return bool(_LABEL_WORD.search(words)) and not _HEADER_LABEL.search(words)


def is_application_name(name: str) -> bool:
    """Return whether the column `name` denotes a detected application, such as nDPI's protocol."""
    return bool(_APPLICATION_NAME.fullmatch(_normalize_name(name)))


def is_label_name(name: str) -> bool:
    return has_label_word(name) or is_application_name(name)


def _normalize_name(name: str) -> str:
    return " ".join(split_words(name))
