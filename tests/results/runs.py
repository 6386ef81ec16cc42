"""Runs tcc commands and benchmarks in subprocesses."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from attrs import frozen

from tests.results.sources import MissingInputError

ROOT = Path(__file__).parents[2]
WORK_DIRECTORY = ROOT / "build/results"  # persistent, so that searches and training resume


@frozen
class ProcessResult:
    output: Path
    seconds: float
    peak_bytes: int  # of the largest process

    def read_json(self):
        return json.loads(self.output.read_bytes())


def run_python(*arguments, cache_directory=WORK_DIRECTORY / "cache"):
    """Run Python under GNU time. Pass an empty `cache_directory` to include training time."""
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    output, usage_path = WORK_DIRECTORY / "output", WORK_DIRECTORY / "usage"
    # A direct child's peak RSS would include the memory of this process.
    command = ["time", "-f", "%e %M", "-o", usage_path, sys.executable, *map(str, arguments)]
    with output.open("wb") as file:
        subprocess.run(
            command, stdout=file, env=os.environ | {"TCC_CACHE": cache_directory}, check=True
        )
    seconds, kibibytes = usage_path.read_text().split()
    return ProcessResult(output, float(seconds), int(kibibytes) * 1024)


def run_tcc(*arguments, **options):
    return run_python("-m", "tcc", *arguments, **options)


def run_build(name, *arguments):
    """Build into `WORK_DIRECTORY / name`, and return the manifest."""
    return run_tcc("build", *arguments, "--out", WORK_DIRECTORY / name, "--json").read_json()


@cache
def run_benchmarks(module, selection=""):
    """Return each benchmark's median `seconds` and extra info, by test name."""
    json_path = WORK_DIRECTORY / f"{module}.json"
    test_path = ROOT / f"tests/benchmarks/test_{module}.py"
    run_python(
        "-m",
        "pytest",
        test_path,
        "-k",
        selection,
        "--benchmark-only",
        f"--benchmark-json={json_path}",
    )
    if "skipped" in (WORK_DIRECTORY / "output").read_text(encoding="utf-8").splitlines()[-1]:
        raise MissingInputError(
            f"{test_path.name} needs the `bench` extra, and external data in TCC_SHARED"
        )
    return {
        result["name"].removeprefix("test_"): result["extra_info"]
        | {"seconds": result["stats"]["median"]}
        for result in json.loads(json_path.read_bytes())["benchmarks"]
    }
