"""Fit the session-bytes representation: detect leaking bytes, and fit the capture options."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from tcc.compiler.data.audit import Leak
from tcc.compiler.data.leakage.byte_ranges import find_byte_leaks, starts_with_headers
from tcc.compiler.data.reading import UNLABELLED, SelectedInputs, SourceData
from tcc.compiler.data.split import Mask
from tcc.dsl.data_settings import Data, list_names
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.session_bytes import (
    MAX_UNCUT_FRACTION,
    SessionFeatures,
    count_sessions_over_limit,
)
from tcc.runtime.inputs.shards import Shard
from tcc.runtime.traffic.extraction import COALESCED, LOST_SEGMENT
from tcc.runtime.traffic.frames import Records
from tcc.runtime.traffic.options import SequenceOptions, SessionOptions

# Fractions of the training sessions:
MIN_CUT_FRACTION = 0.01  # cut by a snap length, which is systematic
MIN_LOST_FRACTION = 0.1  # with a lost segment, of which most captures have a few
MIN_UNIFORM_CUT_FRACTION = 0.5  # cut to one size, for whole packets to be cut to it too
MAX_CUT_SIZES = 64

_Options = TypeVar("_Options", SessionOptions, SequenceOptions)


@frozen(eq=False)
class SessionFitter:
    unfitted: SessionFeatures
    data: SourceData
    settings: Data

    def select_inputs(self, labels: NDArray[np.int32], names: tuple[str, ...]) -> SelectedInputs:
        """Select all session bytes, since none can be excluded, and report leaking byte ranges."""
        data = self.data
        shards = data.unsplit_shards + data.held_out_shards
        sessions = np.vstack(
            [self.unfitted.encode_rows(shard.rows) for shard in shards], dtype=np.uint8
        )
        leaks = audit_bytes(sessions, labels, names, data, self.settings)
        return SelectedInputs(sessions, leaks, data.index_files(), data.concatenate_times())

    def fit_features(self, selection: SelectedInputs, is_training: Mask) -> SessionFeatures:
        features = evolve(self.unfitted, labelling=self.data.labelling)
        shards = self.data.unsplit_shards
        shortest = min(shards, key=lambda shard: shard.rows.shape[1])
        width, length = shortest.rows.shape[1], features.input_length
        masks_name = bool(features.extractor and features.extractor.mask_server_name)
        if isinstance(extractor := self.data.get_extractor(), SessionOptions):
            if width < length:
                raise TccError(
                    f"the spec reads {length} bytes of a session, but {shortest.path} contains "
                    f"{width}: extract the sessions again, or reduce the spec's `length`"
                )
            is_masked = extractor.mask_server_name or masks_name
            extractor = evolve(
                fit_truncation(extractor, shards), length=length, mask_server_name=is_masked
            )
            return evolve(features, extractor=extractor)
        # Every tool extracts the same payload bytes, but not the same headers, masks or padding.
        options = features.extractor
        is_payload = options and not (options.headers or selection.leaks or width < length)
        is_payload = is_payload and not starts_with_headers(np.asarray(shards[0].rows))
        if masks_name and not is_payload:
            raise TccError(
                f"`mask_server_name` requires captures or {length} payload bytes without leaks, "
                f"which {shortest.path} does not contain"
            )
        return evolve(features, origin="arrays", extractor=options if is_payload else None)


def audit_bytes(
    sessions: NDArray[np.uint8],
    labels: NDArray[np.int32],
    names: tuple[str, ...],
    data: SourceData,
    settings: Data,
) -> tuple[Leak, ...]:
    """Return the leaking byte ranges of the unsplit `sessions`, marking those in `accept_leaks`."""
    is_accepted = np.zeros(sessions.shape[1], bool)
    for name in list_names(settings.accept_leaks):
        is_accepted[_parse_byte_range(name)] = True
    indices, events = np.flatnonzero(labels != UNLABELLED), data.concatenate_events()
    endpoints = None if events is None else _get_endpoints(events)[indices]
    leaks = find_byte_leaks(sessions[indices], labels[indices], names, endpoints)
    for index, leak in enumerate(leaks):
        if is_accepted[_parse_byte_range(leak.name)].all():
            leaks[index] = evolve(leak, action="accepted")
    return tuple(leaks)


def fit_truncation(options: _Options, shards: Sequence[Shard]) -> _Options:
    """Return `options` with `trained_damage` and `max_packet_bytes` fitted to the `shards`."""
    session_count = sum(len(shard.rows) for shard in shards)
    arrays: list[NDArray[Any]] = [shard.damage for shard in shards if shard.damage is not None]
    damage = np.concatenate([np.zeros(0, int), *arrays])
    sizes, counts = np.unique_counts(damage[damage > 0])
    order = np.argsort(-counts, kind="stable")[:MAX_CUT_SIZES]
    codes = sizes[order].tolist() if counts.sum() >= MIN_CUT_FRACTION * session_count else []
    max_packet_bytes = None
    if codes and counts.max() >= MIN_UNIFORM_CUT_FRACTION * session_count:
        # A smaller limit would remove bytes that the model was trained on.
        limit = int(sizes[counts >= MIN_CUT_FRACTION * session_count].max())
        larger_count = sum(count_sessions_over_limit(shard, limit) for shard in shards)
        max_packet_bytes = limit if larger_count <= MAX_UNCUT_FRACTION * session_count else None
    for code in (LOST_SEGMENT, COALESCED):
        if np.count_nonzero(damage == code) >= MIN_LOST_FRACTION * session_count:
            codes.append(code)
    return evolve(options, trained_damage=tuple(sorted(codes)), max_packet_bytes=max_packet_bytes)


def _get_endpoints(events: Records) -> NDArray[np.uint8]:
    """Return each session's two IPv4 addresses as (sessions, 2, 4) bytes, with zeros for IPv6."""
    addresses = np.column_stack([events[side][:, 0] for side in ("source", "destination")])
    addresses[events["version"] != 4] = 0
    return addresses.astype(">u4").view(np.uint8).reshape(-1, 2, 4)


def _parse_byte_range(name: str) -> slice:
    match = re.fullmatch(r"(?:bytes? *)?([0-9]{1,6})(?: *- *([0-9]{1,6}))?", name.strip())
    if not match:
        raise TccError(f'accept_leaks has {name!r}, expected a byte range such as "bytes 24-27"')
    return slice(int(match[1]), int(match[2] or match[1]) + 1)
