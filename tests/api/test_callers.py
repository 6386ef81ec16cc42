"""Runs the examples of docs/python.md as a script, in Jupyter and under mypy."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

import tcc
from tcc.cli import main

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/python.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.S)

# It uses JAX first, has no `if __name__` guard, and silences the examples' own `print`.
PROLOGUE = """
import logging, os, signal, sys
import jax, polars, sklearn

jax.config.update("jax_enable_x64", True)
jax.numpy.zeros(3).block_until_ready()
signal.signal(signal.SIGTERM, lambda *_: None)
print = lambda *values: None

def state():
    handlers = [signal.getsignal(each) for each in signal.valid_signals()]
    streams = sys.stdout, sys.stderr, os.fstat(2).st_ino, list(logging.root.handlers)
    return dict(os.environ), os.getcwd(), handlers, streams

before = state()
"""
EPILOGUE = """
from concurrent.futures import ThreadPoolExecutor

with ThreadPoolExecutor() as pool:
    builds = list(pool.map(lambda n: tcc.build(search.spec, seed=n, out=f"seed{n}"), (1, 2)))
assert [each.firmware.learned.training.recipe.seed for each in builds] == [1, 2]
assert state() == before and jax.config.jax_enable_x64
sys.stdout.write("done")
"""


@pytest.fixture
def project(tmp_path):
    assert main(["init", str(tmp_path / "mine")]) == 0
    (tmp_path / "flows.csv").write_bytes((ROOT / "tests/released/flows.csv").read_bytes())
    return tmp_path


def test_api_prints_nothing_and_preserves_process_state(project):
    (project / "script.py").write_text("".join([PROLOGUE, *EXAMPLES, EPILOGUE]))
    completed_process = subprocess.run(
        [sys.executable, "script.py"], cwd=project, capture_output=True, text=True
    )
    assert (completed_process.stderr, completed_process.stdout) == ("", "done")


def test_jupyter_kernel_prints_only_requested_output(project):
    manager, client = start_new_kernel(cwd=project)

    def run_cell(cell):
        messages = []
        reply = client.execute_interactive(cell, output_hook=messages.append)["content"]
        assert reply["status"] == "ok", reply["evalue"]
        contents = (message["content"] for message in messages)
        return "".join(
            content.get("text") or content.get("data", {}).get("text/plain", "")
            for content in contents
        )

    try:
        for example in EXAMPLES:
            assert run_cell(f"print = lambda *values: None\n{example}") == ""
        for name in ("spec", "analysis", "search", "build", "cascade", "verdicts"):
            assert 20 < len(run_cell(name)) < 160
        assert "compile" in run_cell("again = tcc.build('mine', progress=True)")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_strict_mypy_accepts_examples_and_rejects_typos(tmp_path):
    (tmp_path / "examples.py").write_text("".join([*EXAMPLES, "tcc.build('a', sead=1).acuracy"]))
    command = [sys.executable, "-m", "mypy", tmp_path / "examples.py"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r"examples.py.*error: .*\[(.*)\]", output) == ["call-arg", "attr-defined"], (
        output
    )


def test_import_tcc_loads_no_other_module():
    script = "import sys; old = {*sys.modules}; import tcc; print(*sys.modules.keys() - old)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "tcc\n"


@pytest.mark.parametrize("name", tcc.__all__)
def test_public_name_resolves_and_is_documented(name):
    assert getattr(tcc, name).__name__ == name
    assert re.search(rf"`(tcc\.)?{name}\b", PAGE)
