import json
from pathlib import Path

import pytest

from tcc.runtime.artifact.publish import check_output_directory, compute_checksums, publish_files
from tcc.runtime.errors import TccError
from tests.disk import limit_file_size


def create_build_files(**files):
    files = {name.replace("__", "/"): text.encode() for name, text in files.items()}
    manifest = json.dumps({"tcc_version": "0", "files": compute_checksums(files)})
    return files | {"manifest.json": manifest.encode()}


def publish_build(files, output_directory):
    """Publish `files`, and return the warnings."""
    return publish_files(files, output_directory, print)


def read_directory(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_publish_creates_directory_without_temporary_files(tmp_path):
    publish_build(create_build_files(a="1", board__b="2"), tmp_path / "new" / "out")
    assert read_directory(tmp_path / "new" / "out") == create_build_files(a="1", board__b="2")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out"]


def test_rebuild_removes_only_stale_build_files(tmp_path):
    publish_build(create_build_files(a="1", old="2", edited="3", board__b="4"), tmp_path)
    (tmp_path / "edited").write_text("mine now")
    (tmp_path / "notes").write_text("mine")
    publish_build(create_build_files(a="5"), tmp_path)
    assert read_directory(tmp_path) == create_build_files(a="5") | {
        "edited": b"mine now",
        "notes": b"mine",
    }
    assert not (tmp_path / "board").exists()


@pytest.mark.parametrize("name", ["Makefile", "manifest.json", "board"])
def test_publish_refuses_to_overwrite_user_file(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(TccError, match=f"{name} exists and was not written by tcc"):
        publish_build(create_build_files(a="1", Makefile="2", board__b="3"), tmp_path)
    assert read_directory(tmp_path) == {name: b"{}"}


def test_publish_ignores_manifest_paths_outside_directory(tmp_path):
    (tmp_path / "precious").write_text("1")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/manifest.json").write_bytes(
        create_build_files(**{"../precious": "1"})["manifest.json"]
    )
    publish_build(create_build_files(a="1"), tmp_path / "out")
    assert (tmp_path / "precious").exists()


def test_full_disk_leaves_previous_build_intact(tmp_path, monkeypatch):
    publish_build(create_build_files(a="1", b="2"), tmp_path)
    write_bytes = Path.write_bytes

    def write_to_full_disk(path, data):
        return write_bytes(Path("/dev/full") if path.name == "b" else path, data)

    monkeypatch.setattr(Path, "write_bytes", write_to_full_disk)
    with pytest.raises(OSError, match="No space left"):
        publish_build(create_build_files(a="3", b="4"), tmp_path)
    assert read_directory(tmp_path) == create_build_files(a="1", b="2")


def test_output_directory_check_rejects_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TccError, match="file is not a directory"):
        check_output_directory(tmp_path / "file" / "out")


def test_publish_backs_up_edited_file(tmp_path):
    assert publish_build(create_build_files(a="1", board__b="2"), tmp_path) == []
    (tmp_path / "board/b").write_text("edited")
    [warning] = publish_build(create_build_files(a="3", board__b="2"), tmp_path)
    [backup_directory] = tmp_path.glob("backup-*")
    assert (
        warning
        == f"replaced your version of {tmp_path / 'board/b'}: a copy is in {backup_directory}"
    )
    assert read_directory(tmp_path) == create_build_files(a="3", board__b="2") | {
        f"{backup_directory.name}/board/b": b"edited"
    }
    assert publish_build(create_build_files(a="4", board__b="5"), tmp_path) == []


def test_publish_backs_up_user_file_included_in_build(tmp_path):
    (tmp_path / "model").write_text("mine")
    publish_build(create_build_files(model="mine", a="1"), tmp_path)
    publish_build(create_build_files(model="mine", a="2"), tmp_path)
    [warning] = publish_build(create_build_files(model="other", a="3"), tmp_path)
    assert "replaced your version of" in warning
    assert [path.read_text() for path in tmp_path.glob("backup-*/*")] == ["mine"]
    assert publish_build(create_build_files(model="another"), tmp_path) == []


def test_failed_first_build_leaves_no_directory(tmp_path):
    with pytest.raises(TccError, match="out: File too large"), limit_file_size(100):
        publish_build(create_build_files(a="1" * 1000), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_publish_keeps_directory_inode_and_follows_symlink(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to("real")
    publish_build(create_build_files(a="1", board__b="2"), tmp_path / "link")
    monkeypatch.chdir(tmp_path / "real")
    publish_build(create_build_files(a="3", board__b="4"), tmp_path / "link")
    assert read_directory(Path()) == create_build_files(a="3", board__b="4")
    publish_build(create_build_files(a="5"), Path())
    assert (tmp_path / "link").is_symlink()
    assert read_directory(tmp_path / "real") == create_build_files(a="5")
