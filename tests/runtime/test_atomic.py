import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tcc.runtime.atomic import check_not_input, write_atomically
from tcc.runtime.errors import TccError
from tests.disk import limit_file_size


def write_text(path, text):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


@pytest.mark.parametrize("method", ["write_csv", "write_parquet"])
def test_failed_polars_write_reports_path_and_keeps_previous_file(tmp_path, method):
    path = tmp_path / "table"
    path.write_text("previous")
    table = pl.DataFrame({"value": np.random.default_rng(0).random(100_000)})
    with (
        pytest.raises(TccError, match=f"^cannot write {path}: File too large$"),
        limit_file_size(10_000),
        write_atomically(path) as temporary_path,
    ):
        getattr(table, method)(temporary_path)
    assert path.read_text() == "previous"
    assert list(tmp_path.iterdir()) == [path]


def test_full_device_raises_write_error():
    with pytest.raises(TccError, match="cannot write /dev/full: No space left on device"):
        write_text(Path("/dev/full"), "text")


def test_write_propagates_non_io_error_and_leaves_no_file(tmp_path):
    with pytest.raises(KeyError), write_atomically(tmp_path / "file"):
        raise KeyError
    assert not list(tmp_path.iterdir())


def test_write_follows_symlink_and_keeps_mode(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write_text(link, "new")
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o600)


def test_named_pipe_receives_content(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text(pipe, "new")
        assert reader.read() == "new"


def test_write_appends_to_redirected_standard_output(tmp_path):
    (log := tmp_path / "log").write_text("first ")
    program = (
        "from pathlib import Path; from tcc.runtime.atomic import write_atomically\n"
        "with write_atomically(Path('/dev/stdout')) as path: path.write_text('second ')\n"
        "print('third')"
    )
    with log.open("a") as output:
        subprocess.run([sys.executable, "-c", program], stdout=output, check=True)
    assert log.read_text() == "first second third\n"


@pytest.mark.parametrize(
    ("output_name", "input_name", "relation"),
    [
        ("data/a.csv", "data/a.csv", "is the input"),
        ("symbolic.csv", "data/a.csv", "is the input"),
        ("data/a.csv", "symbolic.csv", "is the input"),
        ("hard.csv", "data/a.csv", "is the input"),
        ("data/a.csv", "data", "is a file of the input"),
        ("data", "symbolic.csv", "contains the input"),
    ],
)
def test_check_not_input_rejects_overlapping_output(tmp_path, output_name, input_name, relation):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.csv").touch()
    (tmp_path / "symbolic.csv").symlink_to("data/a.csv")
    (tmp_path / "hard.csv").hardlink_to(tmp_path / "data/a.csv")
    with pytest.raises(TccError, match=relation):
        check_not_input(tmp_path / output_name, [None, "missing", tmp_path / input_name])
    check_not_input(tmp_path / "data/new.csv", [tmp_path / input_name])
