import os
import subprocess
import sys
from pathlib import Path

import pytest

from tcc.cli import main
from tests.specs import write_spec

UNFORMATTED, FORMATTED = (
    b"train{epochs=5} # caf\xe9\nuse a\n",
    b"train { epochs = 5 }  # caf\xe9\nuse a\n",
)


@pytest.fixture(autouse=True)
def _enter_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_fmt_searches_directories_and_writes_only_changed_files(tmp_path, capsys):
    unformatted_path, formatted_path = (
        write_spec(tmp_path / "a b", UNFORMATTED, "é"),
        write_spec(tmp_path, FORMATTED),
    )
    hidden_path, original_stat = write_spec(tmp_path / ".venv", UNFORMATTED), formatted_path.stat()
    assert main(["fmt"]) == 0
    assert capsys.readouterr().out == "a b/é.tcspec\n"
    assert (unformatted_path.read_bytes(), hidden_path.read_bytes()) == (FORMATTED, UNFORMATTED)
    assert (formatted_path.stat().st_ino, formatted_path.stat().st_mtime_ns) == (
        original_stat.st_ino,
        original_stat.st_mtime_ns,
    )


@pytest.mark.parametrize("option", ["--check", "--diff"])
@pytest.mark.parametrize(("text", "status"), [(UNFORMATTED, 1), (FORMATTED, 0)])
def test_check_and_diff_do_not_write(tmp_path, capfdbinary, option, text, status):
    path = write_spec(tmp_path, text)
    assert main(["fmt", option, str(path)]) == status
    assert bool(capfdbinary.readouterr().out) == bool(status)
    assert path.read_bytes() == text


def test_diff_applies_with_patch(tmp_path, capfdbinary):
    path = write_spec(tmp_path, UNFORMATTED.rstrip())
    main(["fmt", "--diff"])
    subprocess.run(["patch", "-p0"], input=capfdbinary.readouterr().out, check=True)
    assert path.read_bytes() == FORMATTED


@pytest.mark.parametrize(
    ("stdin", "expected_stdout", "status"),
    [(UNFORMATTED, FORMATTED, 0), (FORMATTED, FORMATTED, 0), (b"train {", b"", 1)],
)
def test_fmt_formats_stdin(stdin, expected_stdout, status):
    command = [sys.executable, "-m", "tcc", "fmt", "-"]
    process = subprocess.run(command, input=stdin, capture_output=True, check=False)
    assert (process.stdout, process.returncode) == (expected_stdout, status)


@pytest.mark.parametrize(
    "invalid_content",
    [b"train{epochs:5}", "use  a".encode("utf-16"), b" " * 2_000_000],
    ids=["syntax", "utf-16", "huge"],
)
def test_fmt_reports_invalid_file_and_formats_the_rest(tmp_path, capsys, invalid_content):
    invalid_path, valid_path = (
        write_spec(tmp_path, invalid_content, "a"),
        write_spec(tmp_path, UNFORMATTED, "b"),
    )
    assert main(["fmt", "missing.tcspec", "."]) == 1
    errors = capsys.readouterr().err
    assert "error: missing.tcspec: No such file" in errors
    assert "a.tcspec:1:" in errors
    assert (invalid_path.read_bytes(), valid_path.read_bytes()) == (invalid_content, FORMATTED)


@pytest.mark.parametrize("ending", [b"\r\n", b"\r"])
def test_fmt_preserves_bom_and_line_endings(tmp_path, ending):
    path = write_spec(tmp_path, b"\xef\xbb\xbf" + UNFORMATTED.replace(b"\n", ending))
    assert main(["fmt"]) == 0
    assert path.read_bytes() == b"\xef\xbb\xbf" + FORMATTED.replace(b"\n", ending)


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_fmt_preserves_permissions_and_links(tmp_path, create_link):
    path, link_path = (
        write_spec(tmp_path / "lib", UNFORMATTED + b"\n" * 20),
        tmp_path / "other.tcspec",
    )
    path.chmod(0o640)
    create_link(link_path, path)
    assert main(["fmt", "other.tcspec"]) == 0
    assert link_path.samefile(path)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (FORMATTED, 0o640)


def test_failed_write_preserves_file(tmp_path, monkeypatch, capsys):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    path = write_spec(tmp_path, UNFORMATTED)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert main(["fmt"]) == 1
    assert capsys.readouterr().err == "error: spec.tcspec: No space left on device\n"
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], UNFORMATTED)
