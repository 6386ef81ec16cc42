import numpy as np
import polars as pl
import pytest

from tcc.backends import quantize
from tcc.compiler.ir.weights import encode_weights
from tcc.compiler.training.config import TrainingRun, resolve_config
from tcc.compiler.training.initialization import initialize_model
from tcc.dsl.load import load_spec
from tcc.pipeline.runner import StageRunner
from tcc.pipeline.stages import TrainedModel, prepare_stages
from tcc.runtime.errors import TccError
from tests.data import save_csv
from tests.specs import write_spec

SPEC = """
data { source = table("flows.csv"), scale = minmax(-1, 1) }
model m {
  dense(2), relu, exit early { dense(classes) }
  on cloud { dense(classes) }
}
device { target = nucleo-f401re }
cloud { target = server, precision = int8 }
"""
SIGNAL = 0.004  # beside noise of size 1, in the tensor that both exits read


def measure_agreement(directory, cache_key):
    """Lower a float model whose signal rounds to zero in int8, and return the tiers' agreement."""
    x, noise = np.random.default_rng(0).uniform(-1, 1, (2, 3000))
    labels = np.where(x > 0, "b", "a")
    save_csv(pl.DataFrame({"x": x, "noise": noise, "label": labels}), directory / "flows.csv")
    spec, runner = load_spec(write_spec(directory, SPEC)), StageRunner()
    stages = prepare_stages(spec, directory / "out", runner)
    data, graph = stages.data, stages.graph
    model = initialize_model(graph, 0)
    hidden_layer, *heads = model.weights.values()
    hidden_layer["kernel"][:], hidden_layer["bias"][:] = [[SIGNAL, 0], [0, 1]], [SIGNAL, 1]
    for head in heads:
        head["kernel"][:], head["bias"][:] = [[0, 4 / SIGNAL], [0, 0]], [0, -4]
    config = resolve_config(spec.train, graph, data)
    training = TrainingRun(recipe=config, history=(), kept_epoch=0, device="cpu")
    trained_model = TrainedModel(cache_key, encode_weights(model), training)
    return stages.lower_model(trained_model, "m").agreement


def test_fine_tuning_recovers_firmware_and_later_tiers(tmp_path):
    assert measure_agreement(tmp_path, "tuned") > 0.97


def test_loss_after_fine_tuning_fails_build(tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "FINE_TUNE_RATES", ())
    with pytest.raises(TccError, match="int8 loses accuracy at the exit `early`"):
        measure_agreement(tmp_path, "untuned")
