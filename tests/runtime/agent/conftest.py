import pytest

from tcc.cli import main
from tests.data import CAPTURES
from tests.specs import write_spec

SPEC = """
data { source = SOURCE }
model m { LAYERS, exit early { dense(classes) }, on cloud { dense(16), relu, dense(classes) } }
cloud { target = server }
train { epochs = 3 }
thresholds { using = nsga2(10, generations = 2) }
"""


def build_from_captures(factory, source, layers):
    directory = factory.mktemp("captured")
    spec = write_spec(directory, SPEC.replace("SOURCE", source).replace("LAYERS", layers))
    assert main(["build", str(spec), "--data", str(CAPTURES), "--out", str(directory / "out")]) == 0
    return directory / "out"


@pytest.fixture(scope="session")
def flow_build(tmp_path_factory):
    return build_from_captures(tmp_path_factory, 'flows("captures", window = 2 s)', "dense(8)")


@pytest.fixture(scope="session")
def session_build(tmp_path_factory):
    return build_from_captures(
        tmp_path_factory, 'sessions("captures", length = 48 B)', "flatten, dense(8)"
    )


@pytest.fixture(scope="session")
def packet_build(tmp_path_factory):
    source = 'packets("captures", count = 6, gaps = true)'
    return build_from_captures(tmp_path_factory, source, "input sizes { embed(4), dense(8) }")


@pytest.fixture(autouse=True)
def _unset_broker(monkeypatch):
    monkeypatch.delenv("TCC_BROKER", raising=False)
