"""Find label proxies: columns that copy, rename, refine or coarsen the label.

A useful feature also predicts the label, so prediction alone is not evidence. A proxy must also be
named like a label, or hold names or codes that describe no property of traffic.
"""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tcc.compiler.data.audit import Leak
from tcc.compiler.data.classes import MAX_CLASSES
from tcc.compiler.data.leakage.column_names import (
    has_label_word,
    is_application_name,
    is_traffic_property,
    split_words,
)
from tcc.compiler.data.leakage.value_patterns import MIN_ROWS, is_integral
from tcc.runtime.inputs.label_normalization import normalize_label
from tcc.runtime.tables.cells import cast_to_text

Integers = NDArray[np.integer]

# A whole value that is a protocol, a state, a direction or a set of flags. 'TLS.Zoom' is none.
_PROTOCOL_VALUE = (
    r"^((?i:tcp|udp|icmp|igmp|arp|sctp|gre|esp|ospf|ipv?[46]?|https?|dns|ssh|ssl|tls|quic|ftp|smtp"
    r"|pop3|imap|ntp|dhcp|snmp|mqtt|coap|smb|irc|sip|rtp|telnet|get|post|put"
    r"|sf|s[0-3h]|rej|rst[or]?|oth|fin|int|con|req|syn|ack|in(bound)?|out(bound)?|[lr]2[lr]"
    r"|ingress|egress|established|closed|new)([-_ /]?v?[\d.]+|[-_ ,|](?i:syn|ack|data|icmp))*"
    r"|[FSRPAUEC]*[._][._FSRPAUEC]*|[^\p{L}\p{N}]*)$"
)
_VERDICT_WORD = (
    r"(?i)benign|normal|legit|attack|malic|malware|anomal|botnet|exploit|brute|backdoor|\bd?dos\b"
)
_MIN_ERROR_REDUCTION = 0.97
_APPLICATION_LABEL_WORDS = {"app", "application", "category", "protocol"}
_GENERIC_WORDS = {"column", "name", "id", "flow", "type", "proto", "protocol"}


def find_label_proxy(
    column: pl.Series, labels: Integers, label_names: tuple[str, ...], label_column: str | None
) -> Leak | None:
    label_words = set(split_words(label_column or ""))
    is_application = is_application_name(column.name)
    is_application_label = is_application and bool(label_words & _APPLICATION_LABEL_WORDS)
    has_label_name = has_label_word(column.name) or is_application_label
    shared_words = (set(split_words(column.name)) & label_words) - _GENERIC_WORDS
    is_related = bool(shared_words) and not is_traffic_property(column.name)
    if column.dtype != pl.String and is_traffic_property(column.name) and not has_label_name:
        return None
    values = column.unique(maintain_order=True)
    if not 2 <= len(values) <= min(MAX_CLASSES, len(column) // 2):
        return None
    codes = compute_codes(column)
    counts = np.zeros((codes.max() + 1, len(label_names)), int)  # by value and label
    np.add.at(counts, (codes, labels), 1)
    counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    label_lambda, value_lambda = map(_compute_error_reduction, (counts, counts.T))
    if has_label_name:
        is_proxy = max(label_lambda, value_lambda) >= 0.5
    elif not (is_proxy := is_related and label_lambda >= 0.9):
        is_determined = max(label_lambda, value_lambda) >= _MIN_ERROR_REDUCTION
        is_proxy = is_determined and _is_label_like(values, counts, label_names)
    if not is_proxy:
        return None
    accuracy = counts.max(axis=1 if label_lambda >= value_lambda else 0).sum() / counts.sum()
    relation = "give the label" if label_lambda >= value_lambda else "follow from the label"
    evidence = f"its {len(values)} values {relation} in {accuracy:.1%} of rows"
    return Leak(column.name, "label", evidence)


def compute_codes(column: pl.Series) -> NDArray[np.intp]:
    """Return each row's rank among the distinct values, from 1, or 0 for null."""
    return column.rank("dense").fill_null(0).to_numpy().astype(np.intp)


def are_class_values(values: pl.Series) -> bool:
    """Return whether most of a column's distinct text `values` could be the names of classes."""
    texts = values.drop_nulls()
    return 2 * texts.str.contains(_PROTOCOL_VALUE).sum() < len(texts)


def _compute_error_reduction(counts: Integers) -> float:
    """Return Goodman and Kruskal's lambda for predicting the column of `counts` from its row."""
    baseline_errors = counts.sum() - counts.sum(axis=0).max()
    errors = counts.sum() - counts.max(axis=1).sum()
    return float(1 - errors / baseline_errors) if baseline_errors else 0.0


def _is_label_like(values: pl.Series, counts: Integers, label_names: tuple[str, ...]) -> bool:
    texts = cast_to_text(values).drop_nulls()
    is_copy = {*map(normalize_label, texts)} <= {*map(normalize_label, label_names)}
    if values.dtype == pl.String and (is_copy or texts.str.contains(_VERDICT_WORD).any()):
        return True
    errors = counts.sum() - max(counts.sum(axis=0).max(), counts.sum(axis=1).max())
    if is_traffic_property(values.name) or errors < MIN_ROWS or len(values) > counts.sum() / 5:
        return False
    if values.dtype == pl.String:
        return are_class_values(texts)
    # Numeric labels are integers, and at least one label, such as "normal", has a unique code.
    numbers = np.sort(values.drop_nulls().to_numpy())
    margins = np.maximum(counts.sum(axis=0), counts.sum(axis=1)[:, None])
    pair_count = int((counts >= 0.9 * margins).sum())
    are_codes = numbers[0] in (-1, 0, 1) and numbers[-1] <= len(numbers)
    is_bijection = pair_count == max(counts.shape) > 2
    return bool(is_integral(numbers) and pair_count and (are_codes or is_bijection))
