"""Tests the agent as a gateway to emulated firmware, over a pseudo-terminal."""

import os
import shutil
from contextlib import closing, contextmanager
from select import select
from threading import Event, Thread

from tcc.backends.firmware.board_emulator import BoardEmulator
from tcc.backends.firmware.image import read_image
from tcc.runtime.agent import gateway
from tcc.runtime.artifact.manifest import load_artifact
from tcc.runtime.inputs.encoding import read_inputs
from tests.backends.firmware.programs import F401
from tests.cli.harness import get_cli_error, read_manifest
from tests.cli.test_cascade_firmware import flows, sessions
from tests.data import CAPTURES
from tests.runtime.agent.harness import (
    assert_matches_classify,
    run_edge,
    start_agent,
    update_manifest,
)
from tests.runtime.offload.harness import assert_verdicts_equal

__all__ = ["flows", "sessions"]


@contextmanager
def attach_emulated_board(build):
    board, stop_event = BoardEmulator(read_image(build / "firmware.elf"), F401), Event()
    board_fd, host_fd = os.openpty()

    def serve_uart():
        while not stop_event.is_set():
            if select([board_fd], [], [], 0.05)[0]:
                board.write(os.read(board_fd, 4096))
                os.write(board_fd, board.read())

    (thread := Thread(target=serve_uart)).start()
    try:
        yield os.ttyname(host_fd)
    finally:
        stop_event.set()
        thread.join()
        os.close(board_fd)
        os.close(host_fd)


def test_board_and_cloud_verdicts_match_classify(flows, sessions, capsys):
    for build, data in (flows, flows.parent / "new.csv"), (sessions, CAPTURES / "ssh/ssh-1.pcap"):
        with attach_emulated_board(build) as port:
            lines, log = run_edge(capsys, build, data, "--port", port)
        assert_matches_classify(capsys, lines, build, data)
        assert f"The board ran {len(lines)} events" in log
        assert build is sessions or {line["tier"] for line in lines} == {"device", "cloud"}


def test_firmware_of_other_build_is_rejected(flows, sessions, capsys):
    with attach_emulated_board(sessions) as port:
        error = get_cli_error(capsys, "edge", flows, flows.parent / "new.csv", "--port", port)
    assert "another build's firmware" in error
    assert "is a microcontroller" in get_cli_error(capsys, "bench", flows)


def test_disconnect_loses_no_event_and_firmware_thresholds_stay_fixed(flows, tmp_path, capsys):
    build, table = shutil.copytree(flows, tmp_path / "out"), flows.parent / "new.csv"
    rows = table.read_bytes().splitlines(keepends=True)
    attachment = attach_emulated_board(build)
    with start_agent(build, "-", "--port", attachment.__enter__()) as agent:
        try:
            agent.write_stdin(b"".join(rows[:41]))
            agent.wait_for_lines(40)
            update_manifest(build, thresholds=[[1, 1] for _ in read_manifest(build)["thresholds"]])
            agent.wait_for_log("Flash firmware.bin")
        finally:
            attachment.__exit__(None, None, None)
        agent.write_stdin(b"".join(rows[41:]))
        agent.wait_for_lines(300)
        agent.stop()
    assert "disconnected, so the host runs its tier" in agent.log
    assert "The board ran 40 events" in agent.log
    assert_matches_classify(capsys, agent.lines, flows, table, ignored_fields=["file"])


def test_gateway_reconnects_to_board(flows, tmp_path, monkeypatch, caplog):
    artifact, port = load_artifact(flows), tmp_path / "ttyACM0"
    inputs = next(read_inputs(artifact.features, flows.parent / "new.csv", raw=True)).inputs[:8]
    caplog.set_level("INFO", "tcc")
    with attach_emulated_board(flows) as first_port:
        port.symlink_to(first_port)
        board = gateway.SerialGateway(artifact, str(port))
        expected, _ = board.run_tier(inputs)
    port.unlink()
    with closing(board), attach_emulated_board(flows) as second_port:
        assert board.run_tier(inputs) is None
        monkeypatch.setattr(gateway, "RETRY_SECONDS", 0)
        assert board.run_tier(inputs) is None
        port.symlink_to(second_port)
        actual, _ = board.run_tier(inputs)
    assert_verdicts_equal(actual, expected)
    assert board.event_count == 16
    warning, notice = caplog.messages
    assert warning.startswith(f"board on {port} disconnected")
    assert notice == f"board on {port} reconnected"
