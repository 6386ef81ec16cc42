import pytest

from tcc.compiler.search.surrogate import predict_scores
from tests.compiler.search.spaces import create_record


def test_surrogate_learns_which_family_short_runs_underrate():
    def create_features(family, size):
        return {"cycles": size / 10, "conv count": family}

    runs = [(family, size, "short", 0.8 + family / 100) for family in (0, 1) for size in range(5)]
    full_runs = [(family, size, "full", 0.88 - family / 50) for family in (0, 1) for size in (0, 1)]

    def predict_conv_advantage(rows):
        records = [create_record("", 1, accuracy, depth) for *_, depth, accuracy in rows]
        features = [create_features(family, size) for family, size, *_ in rows]
        means = predict_scores(
            records, features, [create_features(0, 3), create_features(1, 3)]
        ).means
        return means[1] - means[0]

    assert predict_conv_advantage(runs + full_runs) < 0 < predict_conv_advantage(runs)


@pytest.mark.parametrize("gain", [0.02, -0.02])
def test_surrogate_learns_effect_of_more_epochs(gain):
    runs = [(size, epochs) for size in range(4) for epochs in (None, 60)]
    records = [
        create_record(
            "", 1, 0.8 + size / 100 + gain * bool(epochs), epochs=epochs, default_epochs=20
        )
        for size, epochs in runs
    ]
    features = [{"cycles": size} for size, _ in runs]
    default, extended = predict_scores(records, features, [{"cycles": 5}] * 2, [1, 3]).means
    assert (extended - default) * gain > 0
