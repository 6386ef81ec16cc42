"""Tests what a restart writes, for each point at which a destination's write was cut short."""

import fcntl
import os
import socket
from contextlib import closing, contextmanager, suppress

import pytest

from tcc.runtime.agent.destinations import FileDestination, LineQueue, SyslogDestination
from tcc.runtime.agent.state.outbox import Outbox
from tcc.runtime.agent.state.store import StateStore

OLD_LINE, LINES = b'{"id":-1}\n', b"".join(b'{"id":%d}\n' % index for index in range(1000))
LINE_BYTES = len(b'{"id":0}\n')


@contextmanager
def open_outbox(directory, destination, has_alerts=False, has_rebooted=False):
    """Yield an outbox and a queue of its recovered lines. Exit commits nothing, like a kill."""
    with closing(StateStore(directory / "state")) as store, closing(destination):
        queue = LineQueue(outbox := Outbox(store, destination, has_alerts=has_alerts))
        queue.add_lines(outbox.recover_lines(has_rebooted))
        store.commit()
        yield store, outbox, queue


def commit_lines(directory, destination, has_alerts=False, is_written=False):
    with open_outbox(directory, destination, has_alerts) as (store, outbox, queue):
        outbox.stage_lines(LINES)
        store.commit()
        if is_written:
            queue.add_lines(LINES)
            queue.flush()


def restart(directory, destination, **options):
    with open_outbox(directory, destination, **options) as (_, _, queue):
        queue.flush()


def open_file(path):
    return FileDestination(str(path), path)


def append_bytes(path, data):
    with path.open("ab") as file:
        file.write(data)


@pytest.mark.parametrize("has_alerts", [False, True])
@pytest.mark.parametrize("written_bytes", [0, 3, 2 * LINE_BYTES, 5000, len(LINES)])
@pytest.mark.parametrize("change", ["none", "rename", "new file", "interleaved log"])
def test_partial_write_is_completed(tmp_path, has_alerts, written_bytes, change):
    old_path = path = tmp_path / "lines"
    path.write_bytes(OLD_LINE)
    commit_lines(tmp_path, open_file(path), has_alerts)
    log_line = b"warning: x\n" * (change == "interleaved log")
    append_bytes(path, log_line + LINES[:written_bytes])
    if change == "rename":
        old_path = path.rename(tmp_path / "lines.1")
    elif change == "new file":
        path = tmp_path / "more"
    for _ in range(2):
        restart(tmp_path, open_file(path), has_alerts=has_alerts)
    contents = [file.read_bytes() for file in dict.fromkeys([old_path, path])]
    assert b"".join(contents) == OLD_LINE + log_line + LINES
    assert contents[0].endswith(b"\n")


@pytest.mark.parametrize("has_alerts", [False, True])
@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize("change", ["truncate", "delete"])
def test_written_lines_are_not_repeated_without_old_content(
    tmp_path, has_alerts, is_written, change
):
    commit_lines(tmp_path, open_file(path := tmp_path / "lines"), has_alerts, is_written)
    path.unlink() if change == "delete" else path.write_bytes(b"")
    os.utime(path, (1, 1)) if change == "truncate" else None  # the clock may not have ticked
    restart(tmp_path, open_file(path), has_alerts=has_alerts)
    assert path.read_bytes() == (b"" if is_written else LINES)


def test_full_pipe_holds_whole_lines_and_gets_each_once(tmp_path):
    read_descriptor, write_descriptor = os.pipe2(os.O_NONBLOCK)
    with os.fdopen(read_descriptor, "rb") as reader, os.fdopen(write_descriptor, "wb"):
        fcntl.fcntl(write_descriptor, fcntl.F_SETPIPE_SZ, 4096)
        commit_lines(tmp_path, FileDestination("pipe", descriptor=write_descriptor))
        parts = []
        for _ in range(4):
            with suppress(BlockingIOError):
                restart(tmp_path, FileDestination("pipe", descriptor=write_descriptor))
            parts.append(reader.read() or b"")
    assert b"".join(parts) == LINES != parts[0]
    assert all(part.endswith(b"\n") for part in filter(None, parts))


@pytest.mark.parametrize("has_rebooted", [False, True])
def test_queued_syslog_alerts_are_sent_once(tmp_path, monkeypatch, has_rebooted):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tcc.runtime.agent.destinations.SYSLOG_TIMEOUT_SECONDS", 0)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as syslog:
        syslog.bind("log")
        commit_lines(tmp_path, SyslogDestination("log"), has_alerts=True)
        lines = []
        for _ in range(3):  # each run fills the socket's queue
            with suppress(BlockingIOError):
                destination = SyslogDestination("log")
                restart(tmp_path, destination, has_alerts=True, has_rebooted=has_rebooted)
            with suppress(BlockingIOError):
                while True:
                    lines.append(syslog.recv(100).partition(b": ")[2])
    assert lines == LINES.splitlines()[: max(len(lines), 3)]
