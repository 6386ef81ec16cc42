"""Tests publishing under SIGKILL, with concurrent processes, and without link support."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from tcc.runtime.artifact.transaction import STAGING_DIRECTORY, lock_directory
from tests.runtime.artifact.test_publish import create_build_files, publish_build, read_directory

OLD = create_build_files(same="0", changed="1", stale="2", board__changed="3", removed__stale="4")
NEW = create_build_files(same="0", changed="5", added="6", board__changed="7", created__added="8")
USER_FILES = {"notes": b"mine", "board/notes": b"mine too"}

# For each line of input, forks a process that publishes NEW and that SIGKILL ends just before its
# Nth file system operation. Prints that process's exit code.
KILLING_PUBLISHER = """
import itertools, json, os, signal, sys
from pathlib import Path
from tests.runtime.artifact.test_transaction import NEW, publish_build

EVENTS = {"open", "os.mkdir", "os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir"}
for line in sys.stdin:
    out, fatal_step = json.loads(line)
    if not (pid := os.fork()):
        steps = itertools.count()

        def kill_at_step(event, _):
            if event in EVENTS and next(steps) == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill_at_step)
        publish_build(NEW, Path(out))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""
REPEATING_PUBLISHER = """
import sys
from pathlib import Path
from tests.runtime.artifact.test_transaction import create_build_files, publish_build

for index in range(30):
    version = f"{sys.argv[2]} {index}"
    names = "a", "b", "board__c", f"only_{sys.argv[2]}"
    files = create_build_files(**dict.fromkeys(names, version))
    assert publish_build(files, Path(sys.argv[1])) == []
"""


def start_python(program, *arguments, **pipes):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[3], text=True, **pipes)


def read_visible_files(directory):
    files = read_directory(directory).items()
    return {name: data for name, data in files if not name.startswith(STAGING_DIRECTORY)}


@pytest.fixture
def publish_until_killed():
    with start_python(KILLING_PUBLISHER, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def run_until_step(output_directory, step):
            """Publish, killing the process at `step`. Return False if it finished earlier."""
            print(json.dumps([str(output_directory), step]), file=process.stdin, flush=True)
            exit_code = int(process.stdout.readline())
            assert exit_code in (0, -signal.SIGKILL)
            return exit_code != 0

        yield run_until_step


@pytest.mark.parametrize("previous_files", [OLD, {}], ids=["rebuild", "first build"])
def test_sigkill_at_any_step_leaves_one_complete_build(
    tmp_path, publish_until_killed, previous_files
):
    is_new_by_step = []
    for step in count():
        output_directory = tmp_path / str(step)
        for name, data in (previous_files | USER_FILES).items():
            (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (output_directory / name).write_bytes(data)
        if not publish_until_killed(output_directory, step):
            break
        visible_files = read_visible_files(output_directory)
        assert visible_files in (previous_files | USER_FILES, NEW | USER_FILES), step
        is_new_by_step.append(visible_files == NEW | USER_FILES)

        copy_directory = shutil.copytree(output_directory, tmp_path / f"copy-{step}", symlinks=True)
        publish_until_killed(output_directory, step % 25)  # during the recovery, too
        assert read_visible_files(output_directory) in (
            previous_files | USER_FILES,
            NEW | USER_FILES,
        ), step
        shutil.rmtree(output_directory)
        assert read_visible_files(copy_directory) == visible_files
        assert publish_build(create_build_files(final="9"), copy_directory) == []
        assert read_directory(copy_directory) == create_build_files(final="9") | USER_FILES
        assert not any(path.is_symlink() for path in copy_directory.rglob("*"))
    assert is_new_by_step == sorted(is_new_by_step)
    assert 10 < sum(is_new_by_step) < len(is_new_by_step) - 10


def test_concurrent_processes_never_mix_builds(tmp_path):
    output_directory, versions = tmp_path / "out", set()
    processes = [start_python(REPEATING_PUBLISHER, output_directory, name) for name in "xyz"]
    while any(process.poll() is None for process in processes):
        with lock_directory(output_directory, lambda _: None):
            files = read_directory(output_directory)
        if files.pop("manifest.json", None):
            assert len(files) == 4
            [version] = set(files.values())
            versions.add(version)
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert len(versions) > 1


def test_publish_works_without_link_support(tmp_path, monkeypatch):
    def refuse_link(*_):
        raise PermissionError(errno.EPERM, "the file system does not support links")

    monkeypatch.setattr(Path, "symlink_to", refuse_link)
    monkeypatch.setattr(Path, "hardlink_to", refuse_link)
    publish_build(OLD, tmp_path)
    publish_build(NEW, tmp_path)
    assert read_directory(tmp_path) == NEW
