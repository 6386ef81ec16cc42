"""Read or stream sessions that are stored as arrays of bytes, in idx (MNIST) or .npz files."""

import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BufferedReader
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from attrs import evolve
from numpy.lib import format as npy
from numpy.typing import NDArray

from tcc.runtime.compression import COMPRESSION_SUFFIXES
from tcc.runtime.errors import TccError
from tcc.runtime.files import check_memory, check_size
from tcc.runtime.input_stream import InputStream, open_input, read_head
from tcc.runtime.inputs.shards import Shard, parse_saved_options
from tcc.runtime.traffic.options import SessionOptions

IDX_MAGIC = b"\0\0\x08"  # of unsigned bytes; the next byte counts the dimensions
NPZ_MAGIC = b"PK\x03\x04"
CHUNK_VALUES = 1 << 20
MAX_ROW_VALUES = 1 << 24
_SESSION_KEYS = ("sessions", "inputs", "x", "data", "images", "features")
_SUBSET_NAMES = ("", "train", "val", "valid", "validation", "test")
_LABEL_KEYS = ("labels", "label", "y", "targets", "target")


def read_arrays(path: Path, *, labels_only: bool = False) -> list[Shard]:
    """Return one shard for each subset in the file: an .npz may hold training and test arrays.

    With `labels_only`, the sessions of an idx file are not read, and have zero length.
    """
    if read_head(path, 4) == NPZ_MAGIC:
        return _read_npz(path)
    labels_path = find_idx_labels(path)
    labels = _read_idx(labels_path) if labels_path else None
    if labels_only and labels is not None:
        return [Shard(path=path, rows=np.zeros((len(labels), 0), np.uint8), labels=labels)]
    sessions = cast_to_bytes(_read_idx(path), path)
    return [Shard(path=path, rows=sessions, labels=_parse_labels(labels, len(sessions), path))]


def find_idx_labels(images_path: Path) -> Path | None:
    path = images_path.with_name(re.sub("images([-._])idx.", r"labels\1idx1", images_path.name))
    stems = (path, path.with_suffix("")) if path != images_path else ()
    suffixes = ("", *COMPRESSION_SUFFIXES)
    candidates = (Path(f"{stem}{suffix}") for stem in stems for suffix in suffixes)
    return next((file for file in candidates if file.is_file() and is_idx_labels(file)), None)


def is_idx_labels(path: Path) -> bool:
    return read_head(path, 4) == IDX_MAGIC + b"\x01"


def _parse_idx_shape(head: bytes, path: Path) -> list[int]:
    """Parse the shape from the idx header in `head`: a 4-byte magic, then 4 bytes per dimension."""
    header_bytes = 4 + 4 * head[3] if len(head) > 3 else 4
    shape = [int.from_bytes(head[offset : offset + 4]) for offset in range(4, header_bytes, 4)]
    if len(head) > 3 and not 1 <= len(shape) <= 4:
        raise TccError(f"{path} has an idx header with {len(shape)} dimensions, expected 1 to 4")
    if len(head) < header_bytes:
        raise TccError(f"{path} has a truncated idx header: {len(head)} of {header_bytes} bytes")
    return shape


def _check_value_count(path: Path, shape: Sequence[int], value_count: int) -> None:
    if value_count != prod(shape):
        raise TccError(
            f"{path} is truncated or corrupt: its header declares {prod(shape):,} bytes, "
            f"but the file contains {value_count:,}"
        )


@contextmanager
def _open_npz(stream: InputStream) -> Iterator[Any]:
    import zipfile  # with shutil, it would delay the agent's start

    with stream.spool_to_file() as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                yield archive
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            message = f"cannot read {stream.path} as .npz arrays of numbers or text: {error}"
            raise TccError(message) from None


def _find_session_keys(keys: Collection[str], path: Path) -> dict[str, str]:
    """Map each subset name to the key of its session array, among the lower-case .npz `keys`."""
    if "flows" in keys:
        raise TccError(f"{path} contains flows, not sessions: extract flows to a .parquet file")
    matches = {subset: _find_key(keys, _SESSION_KEYS, subset) for subset in _SUBSET_NAMES}
    if not any(matches.values()):
        key_list = ", ".join(keys) or "none"
        raise TccError(f"{path} has no array named 'sessions' or 'x'; it has: {key_list}")
    return {subset: key for subset, key in matches.items() if key}


def _find_key(keys: Collection[str], names: tuple[str, ...], subset: str) -> str:
    candidates = (key for name in names for key in (f"{name}_{subset}", f"{subset}_{name}"))
    return next((key.strip("_") for key in candidates if key.strip("_") in keys), "")


def _read_idx(path: Path) -> NDArray[np.uint8]:
    with open_input(path, limit_size=True) as stream:
        shape = _parse_idx_shape(stream.peek(20), path)
        stream.read_chunk(4 + 4 * len(shape))
        values, value_count = bytearray(), 0
        while data := stream.read_chunk(CHUNK_VALUES):
            if (value_count := value_count + len(data)) <= prod(shape):
                check_memory(path, value_count)
                values += data
    _check_value_count(path, shape, value_count)
    return np.frombuffer(values, np.uint8).reshape(shape)


def _read_npz(path: Path) -> list[Shard]:
    with open_input(path) as stream, _open_npz(stream) as archive:
        size_bytes = sum(member.file_size for member in archive.zip.infolist())
        check_size(path, size_bytes)
        check_memory(path, size_bytes)
        arrays = {name.lower(): np.asarray(archive[name]) for name in archive.files}
    session_keys, metadata = _find_session_keys(arrays, path), _read_metadata(arrays, path)
    shards = []
    for subset, key in session_keys.items():
        sessions = cast_to_bytes(arrays[key], path)
        labels, files, times = (
            arrays.get(_find_key(arrays, names, subset))
            for names in (_LABEL_KEYS, ("file",), ("start",))
        )
        shape = (len(sessions),)
        has_times = times is not None and times.shape == shape and times.dtype.kind in "iuf"
        shard = evolve(
            _create_shard(sessions, metadata),
            labels=_parse_labels(labels, len(sessions), path),
            is_test=subset == "test",
            files=files if files is not None and files.shape == shape else None,
            times=np.asarray(times, float) if has_times else None,
        )
        shards.append(shard)
    return shards


def _read_metadata(arrays: Mapping[str, Any], path: Path) -> Shard:
    """Return an empty shard with the metadata that `tcc extract` saved in an .npz, if any."""
    key = next((key for key in arrays if key.lower() == "extractor"), None)
    damage, packet_counts = (
        column if column.ndim == 1 and column.dtype.kind == "i" else None
        for column in (np.asarray(key and arrays.get(name)) for name in ("damage", "packets"))
    )
    return Shard(
        path=path,
        rows=np.zeros((0, 0), np.uint8),
        extractor=parse_saved_options(key and str(arrays[key]), SessionOptions, path),
        damage=damage,
        packet_counts=packet_counts,
    )


def _create_shard(sessions: NDArray[np.uint8], metadata: Shard, rows: slice = slice(None)) -> Shard:
    """Return a shard of `sessions`, with the `rows` slice of `metadata`'s per-session arrays."""

    def slice_column(name: str, column: NDArray[Any] | None) -> NDArray[Any] | None:
        if column is not None and len(column[rows]) != len(sessions):
            counts = f"{len(column):,} after reading {(rows.start or 0) + len(sessions):,} sessions"
            raise TccError(f"{metadata.path} needs one `{name}` per session, got {counts}")
        return None if column is None else column[rows]

    damage = slice_column("damage", metadata.damage)
    packet_counts = slice_column("packets", metadata.packet_counts)
    return evolve(metadata, rows=sessions, damage=damage, packet_counts=packet_counts)


def cast_to_bytes(array: NDArray[Any], path: Path, max_value: float = 0) -> NDArray[np.uint8]:
    """Return `array` as uint8 rows. Floats in [0, 1] are scaled by 255 unless `max_value` > 1."""
    if array.ndim < 2 or not array.size or array.dtype.kind not in "iuf":
        actual = f"{array.dtype} {array.shape}"
        raise TccError(f"{path} must have a row of bytes per session, got {actual}")
    rows = array.reshape(len(array), -1)
    if rows.dtype == np.uint8:
        return rows
    # Floats up to 1 are bytes that were divided by 255, if they multiply back to integers.
    values = rows * 255.0 if rows.dtype.kind == "f" and max(rows.max(), max_value) <= 1 else rows
    levels = np.rint(values)
    if not (levels.min() >= 0 and levels.max() <= 255 and np.abs(values - levels).max() < 0.1):
        raise TccError(
            f"{path} contains values from {rows.min():g} to {rows.max():g} that are not bytes "
            "(integers from 0 to 255, optionally divided by 255). Save other features as a table"
        )
    return np.asarray(levels, np.uint8)


def _parse_labels(array: NDArray[Any] | None, row_count: int, path: Path) -> NDArray[Any] | None:
    if array is None:
        return None
    raw_labels = array
    if array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all():
        array = np.where(array.sum(axis=1) == 1, array.argmax(axis=1), np.nan)  # one-hot
    if array.size != row_count:
        raise TccError(f"{path} has {row_count:,} sessions but {array.size:,} labels")
    if array.dtype.kind == "S":
        return np.strings.decode(array.ravel(), "utf-8", "replace")
    if array.dtype.kind == "U":
        return array.ravel()
    if array.dtype.kind not in "biuf" or not (array == np.floor(array)).all():
        expected, actual = "an integer, text or one-hot", f"dtype {array.dtype}"
        if array.dtype.kind == "f":
            index = np.argmax(array != np.floor(array))
            actual = f"{raw_labels.reshape(row_count, -1)[index].squeeze()} at index {index}"
        raise TccError(f"{path} must have one label per session ({expected}), got {actual}")
    return array.ravel().astype(np.int64)


def stream_arrays(stream: InputStream) -> Iterator[Shard]:
    """Yield the sessions of an idx or .npz file in chunks, in constant memory."""
    if stream.peek(4) == NPZ_MAGIC:
        yield from _stream_npz(stream)
        return
    shape, reader = _parse_idx_shape(stream.peek(20), stream.path), BufferedReader(stream)
    reader.read(4 + 4 * len(shape))
    for chunk in _read_chunks(reader.read, shape, np.dtype(np.uint8), stream.path):
        yield Shard(path=stream.path, rows=cast_to_bytes(chunk, stream.path))


def _stream_npz(stream: InputStream) -> Iterator[Shard]:
    with _open_npz(stream) as archive:
        names = {name.lower(): name for name in archive.files}
        session_keys = _find_session_keys(names, stream.path)
        metadata = _read_metadata(archive, stream.path)
        for key in session_keys.values():
            max_value = _find_max_float(_stream_member(archive, names[key], stream.path))
            end = 0
            for chunk in _stream_member(archive, names[key], stream.path):
                rows = slice(end, end := end + len(chunk))
                yield _create_shard(cast_to_bytes(chunk, stream.path, max_value), metadata, rows)


def _find_max_float(chunks: Iterator[NDArray[Any]]) -> float:
    """Return the first float chunk maximum above 1, which rules out scaled bytes, or else 0."""
    for chunk in chunks:
        if chunk.dtype.kind != "f" or not chunk.size:
            break
        if (max_value := float(chunk.max())) > 1:
            return max_value
    return 0


def _stream_member(archive: Any, name: str, path: Path) -> Iterator[NDArray[Any]]:
    if f"{name}.npy" not in archive.zip.namelist():
        raise ValueError(f"{name} is not an array")
    with archive.zip.open(f"{name}.npy") as stream:
        is_version_1 = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(stream)
        if is_fortran_order or len(shape) < 2 or not prod(shape) or dtype.kind not in "iuf":
            yield archive[name]  # it cannot be read row by row
        else:
            yield from _read_chunks(stream.read, shape, dtype, path)


def _read_chunks(
    read: Callable[[int], bytes], shape: Sequence[int], dtype: np.dtype[Any], path: Path
) -> Iterator[NDArray[Any]]:
    width, value_count = prod(shape[1:]), 0
    if not 0 < width <= MAX_ROW_VALUES:
        raise TccError(f"{path} has {width:,} values per session, expected 1 to {MAX_ROW_VALUES:,}")
    while data := read((CHUNK_VALUES // width + 1) * width * dtype.itemsize):
        value_count += len(data) // dtype.itemsize
        if value_count % width or value_count > prod(shape):
            break
        yield np.frombuffer(data, dtype).reshape(-1, *shape[1:])
    _check_value_count(path, shape, value_count)
