"""Simulates power failures: the agent dies at an fsync, and loses some of its unsynced data."""

import os
import subprocess
import sys
from pathlib import Path

BLOCK_BYTES = 4096
# Each run has a new boot id. Short intervals give a short input many commits.
AGENT_SCRIPT = """
import os, sys
from tcc.runtime.agent import rejected_writer
from tcc.runtime.agent.state import journal
from tcc.runtime.cli.main import main
journal._read_boot_id, journal.COMMIT_BYTES = lambda: str(os.getpid()), 50_000
rejected_writer.FLUSH_INTERVAL_SECONDS = 0
sys.exit(main(["edge", *sys.argv[1:]]))
"""


def run_with_power_failures(arguments, directory, rng, max_sync_count, max_failure_count):
    """Run the agent, whose files are under `directory`, to its end. Return the failure count."""
    synced_directory, library = directory.with_name("synced"), directory.with_name("failure.so")
    synced_directory.mkdir()
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    environment = os.environ | {"LD_PRELOAD": library, "SYNCED_DIRECTORY": synced_directory}
    for failure_count in range(max_failure_count + 1):
        sync_index = rng.randint(1, max_sync_count) if failure_count < max_failure_count else 0
        agent = subprocess.run(
            [sys.executable, "-c", AGENT_SCRIPT, *map(str, arguments)],
            env=environment | {"FAILING_SYNC": str(sync_index)},
            stderr=subprocess.PIPE,
            text=True,
            check=False,
        )
        drop_unsynced_data(directory, synced_directory, rng)
        if agent.returncode != -9:
            break
    assert agent.returncode == 0, agent.stderr
    return failure_count


def drop_unsynced_data(directory, synced_directory, rng):
    for path in sorted(filter(Path.is_file, directory.rglob("*"))):
        copy = synced_directory / str(path.stat().st_ino)
        if not copy.with_suffix(".linked").exists():
            if rng.random() < 0.7:
                path.unlink()
                continue
            copy.with_suffix(".linked").hardlink_to(path)
        content = mix_versions(copy.read_bytes() if copy.exists() else b"", path.read_bytes(), rng)
        path.write_bytes(content)
        copy.write_bytes(content)


def mix_versions(synced, current, rng):
    """Return content in which each block is either version's. A block never written is zeros."""
    size = rng.choice([len(synced), rng.randint(*sorted([len(synced), len(current)]))])
    synced, current = synced.ljust(size, b"\0"), current + synced[len(current) :]
    keep_probability = rng.choice([0, 0.5, 0.95])
    blocks = (
        (current if rng.random() < keep_probability else synced)[offset : offset + BLOCK_BYTES]
        for offset in range(0, size, BLOCK_BYTES)
    )
    return b"".join(blocks)[:size]
