"""Tests that every file in a directory is either read or named in a warning."""

import numpy as np
import pytest

from tcc.runtime.errors import TccError
from tcc.runtime.inputs.arrays import read_arrays
from tcc.runtime.inputs.format_detection import find_data_files
from tests.compressors import COMPRESSORS
from tests.data import encode_idx
from tests.runtime.tables.test_formats import ENCODINGS, create_workbook

CSV = ENCODINGS["csv"]


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def assert_selected_files(directory, read_files, other_files):
    write_files(directory, read_files | other_files)
    data_files = find_data_files(directory)
    assert set(data_files.paths) == {directory / name for name in read_files}
    reported_paths = {warning.partition(" ")[0] for warning in data_files.describe_skipped()}
    assert reported_paths == {str(directory / name) for name in other_files}


def test_directory_selects_tables_and_reports_other_files(tmp_path):
    tables = {
        f"{suffix[1:]}.CSV{suffix}": compress(CSV) for suffix, compress in COMPRESSORS.items()
    }
    tables |= {"a.csv": CSV * 9, "b/eve.json": ENCODINGS["json lines"], "c.xlsx": ENCODINGS["xlsx"]}
    other_files = {
        "a.csv.xz": COMPRESSORS[".xz"](CSV * 9),
        "a.xlsx": ENCODINGS["xlsx"],
        "README.txt": b"text",
        ".hidden.csv": CSV,
        "flows.dat": CSV,
        "label-map.json": b'{"a": 0, "b": 1}',
        "metadata.json": b'{\n  "title": "flows"\n}',
        "features.xlsx": create_workbook({"a": [("number", "name"), (1, "size")]}),
    }
    assert_selected_files(tmp_path, tables, other_files)


def test_directory_of_json_files_is_read(tmp_path):
    tables = {"eve.json": ENCODINGS["json lines"], "old.json.zst": COMPRESSORS[".zst"](CSV)}
    assert_selected_files(tmp_path, tables, {"version.json": b'{"version": 1}'})


def test_symlinked_directory_is_read_once(tmp_path):
    write_files(tmp_path, {"elsewhere/a.csv": CSV, "data/b.csv": CSV})
    (tmp_path / "data/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert [path.name for path in find_data_files(tmp_path / "data").paths] == ["b.csv", "a.csv"]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_directory_selects_compressed_arrays_and_reports_other_files(tmp_path, suffix):
    compress, sessions = COMPRESSORS[suffix], np.arange(6, dtype=np.uint8).reshape(2, 3)
    np.savez(archive := tmp_path / "b.npz", x=sessions, y=[4, 5])
    files = {
        f"a-images-idx3-ubyte{suffix}": compress(encode_idx(sessions)),
        f"b.npz{suffix}": compress(archive.read_bytes()),
    }
    archive.unlink()
    write_files(tmp_path, {f"a-labels-idx1-ubyte{suffix}": compress(encode_idx(np.uint8([4, 5])))})
    assert_selected_files(tmp_path, files, {"flows.csv": CSV})
    for name in files:
        (shard,) = read_arrays(tmp_path / name)
        assert (shard.rows.tolist(), shard.labels.tolist()) == (sessions.tolist(), [4, 5])


def test_directory_without_data_error_lists_files(tmp_path):
    write_files(tmp_path, {"flows.dat": CSV})
    with pytest.raises(TccError, match=r"flows\.dat is not named like a table"):
        find_data_files(tmp_path)
