"""Tests that the first SIGINT only stops the agent's input, even while Polars is parsing."""

import subprocess
import sys

from tests.cli.harness import create_traffic
from tests.data import save_csv

# A file's chunks parse too quickly to time a signal, so the test adds one long parse.
PROGRAM = """
import os, signal, sys, threading
from tcc.cli import main
from tcc.runtime.agent.agent import Agent

process_batches = Agent._process_batches

def process_then_parse(self, batches):
    process_batches(self, batches)
    import polars as pl
    data = b"1,2.5,abc\\n" * 3_000_000
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    while timer.is_alive():
        pl.read_csv(data, has_header=False)

Agent._process_batches = process_then_parse
sys.exit(main(sys.argv[1:]))
"""


def test_interrupt_during_parsing_loses_no_verdict(artifact, tmp_path):
    table = save_csv(create_traffic(100), tmp_path / "flows.csv")
    command = [sys.executable, "-c", PROGRAM, "edge", artifact.folder, table]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 100), result.stderr
