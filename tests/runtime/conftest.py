import json
import shutil
from secrets import token_hex

import pytest

from tcc.cli import main
from tcc.runtime.artifact.manifest import load_artifact
from tcc.runtime.inference.exit_rule import MAX_SCORE
from tests.cli.harness import create_traffic
from tests.cli.test_cascade import SPEC
from tests.data import save_csv
from tests.specs import write_spec


@pytest.fixture(scope="session")
def three_tier_build(tmp_path_factory):
    directory = tmp_path_factory.mktemp("offload")
    save_csv(create_traffic(), directory / "flows.csv")
    assert main(["build", str(write_spec(directory, SPEC)), "--out", str(directory / "out")]) == 0
    return directory / "out"


@pytest.fixture
def create_artifact(three_tier_build, tmp_path):
    """Return a function that copies the build with a new id. Each tier accepts some events."""

    def copy_build():
        directory = shutil.copytree(three_tier_build, tmp_path / token_hex(4))
        manifest = json.loads((directory / "manifest.json").read_text())
        manifest["build_id"] = token_hex(8)
        manifest["thresholds"] = [
            [int(confidence * MAX_SCORE)] * 2 for confidence in (0.97, 0.95, 0.8)
        ]
        (directory / "manifest.json").write_text(json.dumps(manifest))
        return load_artifact(directory)

    return copy_build


@pytest.fixture
def artifact(create_artifact):
    return create_artifact()
