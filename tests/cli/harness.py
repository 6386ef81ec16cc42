"""Helpers that run tcc's commands, read their outputs and generate their input."""

import json
import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from tcc.cli import main


def run_classify(capsys, *arguments):
    capsys.readouterr()
    assert main(["classify", *map(str, arguments), "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def get_cli_error(capsys, *arguments):
    """Run a command that must fail, and return its standard error."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 1
    return capsys.readouterr().err


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


def list_heavy_imports(*arguments, packages=("jax", "tensorflow", "sklearn")):
    """Run `tcc build` in a new process, and return the heavy packages that it imported."""
    script = (
        "import sys; from tcc.cli import main; assert main(sys.argv[1:]) == 0;"
        f"print(sorted(set({packages}) & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, "build", *map(str, arguments)]
    return subprocess.check_output(command, text=True).splitlines()[-1]


ATTACK_LABEL = '<b>=flood"'


def create_traffic(row_count=3000, seed=0, skew=0.0):
    """Return a flow table whose classes form an XOR pattern, which a small layer fits poorly."""
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(2, row_count))
    is_attack = (x + skew * y) * y + rng.normal(0, 0.1, row_count) > 0
    return pl.DataFrame(
        {
            "x": x.round(3),
            "y": np.exp(y).round(3),
            "proto": rng.choice(["tcp", "udp"], row_count),
            "label": np.where(is_attack, ATTACK_LABEL, "normal"),
        }
    )


def run_cli(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr()


def run_cli_json(capsys, *arguments):
    return json.loads(run_cli(capsys, *arguments, "--json").out)


def read_manifest(directory):
    return json.loads((directory / "manifest.json").read_text())


def run_in_namespaces(unshare_flags, script, **options):
    if subprocess.run(f"unshare {unshare_flags} true", shell=True, capture_output=True).returncode:
        reason = "needs Linux's user namespaces"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    arguments = ["unshare", *unshare_flags.split(), "sh", "-c", script]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=300, **options)
