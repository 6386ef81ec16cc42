import pytest

from tcc.compiler.ir import ops
from tcc.compiler.training.config import (
    EpochMetrics,
    compute_one_cycle_factor,
    compute_plateau_factor,
    resolve_config_from_counts,
)
from tcc.dsl.settings import Adam, Train
from tcc.runtime.errors import TccError
from tests.compiler.training.models import build_1d_graph

GRAPH = build_1d_graph(8, ops.Dense(2))


@pytest.mark.parametrize("example_count", [3, 100, 5000, 10**6])
def test_default_config_has_at_least_1000_steps(example_count):
    config = resolve_config_from_counts(Train(), GRAPH, {"a": example_count - 1, "b": 1})
    assert config.batch <= example_count
    assert example_count // config.batch * config.epochs >= 1000


def test_explicit_settings_override_defaults():
    settings = Train(optimizer=Adam(1e-3), batch=128, epochs=100, decay="plateau", starts=3)
    config = resolve_config_from_counts(settings, GRAPH, {"a": 500, "b": 500})
    assert (config.rate, config.batch, config.epochs, config.weight_decay) == (1e-3, 128, 100, 0)


@pytest.mark.parametrize(
    ("weights", "expected"), [("balanced", (5 / 9, 5)), ({"rare": 11}, (0.5, 5.5))]
)
def test_class_weights_average_one_per_example(weights, expected):
    config = resolve_config_from_counts(
        Train(class_weights=weights), GRAPH, {"usual": 90, "rare": 10}
    )
    assert config.class_weights == pytest.approx(expected)


def test_noise_defaults_on_only_for_embeddings():
    embedding, counts = build_1d_graph(8, ops.Embed(2), ops.Dense(2)), {"a": 5, "b": 5}
    cases = (Train(), GRAPH), (Train(), embedding), (Train(noise=0), embedding)
    assert [resolve_config_from_counts(*case, counts).noise for case in cases] == [0, 0.05, 0]


def test_unknown_class_is_rejected_with_suggestion():
    with pytest.raises(TccError, match=r"`rear`.*did you mean `rare`"):
        resolve_config_from_counts(
            Train(class_weights={"rear": 2}), GRAPH, {"usual": 90, "rare": 10}
        )


def test_one_cycle_factor_peaks_and_decays_to_zero():
    assert [compute_one_cycle_factor(progress) for progress in (0, 0.25, 1)] == pytest.approx(
        [0.04, 1, 0]
    )


def test_plateau_factor_halves_without_improvement():
    losses = [3, 2, 2.1, 2.1, 1, 1.1, 1.1, 1.1]
    history = [EpochMetrics(number, 0, loss, 0) for number, loss in enumerate(losses, 1)]
    factors = [compute_plateau_factor(history[:end], patience=6) for end in range(len(losses) + 1)]
    assert factors == [1, 1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25]
