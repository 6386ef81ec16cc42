from random import Random

import numpy as np

from tcc.compiler.search.features import extract_features, standardize_features
from tests.compiler.search.spaces import create_space
from tests.specs import DATA, HEAD, load_spec_text


def test_uses_of_block_share_their_choice_feature(tmp_path):
    model = f"block b {{ conv(4..12 by 4, 3) }}\nmodel m {{ b | (b, relu), {HEAD} }}\n"
    space, rng = create_space(load_spec_text(tmp_path, DATA + model)), Random(0)
    networks = [space.build_network({}, rng) for _ in range(20)]
    paths = {path for network in networks for path in network.candidate.decisions}
    names = {name for network in networks for name in extract_features(network)}
    assert (len(paths), sum(name.startswith("/") for name in names)) == (3, 2)


def test_network_without_layer_does_not_shrink_differences_among_others():
    convolutional = [{"cycles": 1, "conv macs": macs, "conv count": 1} for macs in (12, 14)]
    rows = standardize_features([*convolutional, {"cycles": 1}])
    np.testing.assert_allclose(rows[:2, 1], standardize_features(convolutional)[:, 1])
    assert rows[2, 1] == 0
    assert rows[2, 2] < rows[0, 2]
