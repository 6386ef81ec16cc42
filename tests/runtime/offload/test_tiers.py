import numpy as np
import pytest

from tcc.runtime.inference.predictor import predict_all_exits, run_tiers
from tcc.runtime.inference.tier_model import iterate_slices, load_onnx_tier
from tcc.runtime.offload.tiers import load_remote_tiers
from tcc.runtime.offload.wire import Request
from tests.runtime.offload.harness import assert_verdicts_equal, generate_inputs


def test_duplicate_events_run_once_and_each_get_result(artifact):
    class CountingModel:
        def run(self, inputs, thresholds):
            sizes.append(len(inputs))
            return model.run(inputs, thresholds)

    manifest, edge, sizes = artifact.manifest, load_remote_tiers(artifact, "edge"), []
    thresholds, rows = manifest.get_threshold_array(), np.arange(2000)
    _, device_handoff = run_tiers(
        manifest, {0: load_onnx_tier(artifact, manifest.tiers[0])}, generate_inputs(300), thresholds
    )
    tensor = np.random.default_rng(0).choice(device_handoff, len(rows))
    expected, handoff = run_tiers(manifest, edge.models, tensor, thresholds)
    model, edge.models[1] = edge.models[1], CountingModel()

    [(reply, next_request)] = edge.run_requests([Request(1, 1, thresholds, rows, tensor)])

    assert sizes == [len({row.tobytes() for row in tensor})]
    assert_verdicts_equal(reply.verdicts, expected.select_rows(~expected.rejected))
    assert next_request.rows.tolist() == rows[expected.rejected].tolist()
    assert next_request.tensor.tolist() == handoff.tolist()


@pytest.mark.parametrize("size", [1, 7])
def test_outputs_do_not_depend_on_batch_size(artifact, size):
    # A difference in one bit could make `edge` and `classify` disagree at a threshold.
    inputs, tiers = generate_inputs(700), artifact.manifest.tiers
    models = [load_onnx_tier(artifact, tier) for tier in tiers]
    _, expected = predict_all_exits(tiers, models, inputs, 2)
    parts = [
        predict_all_exits(tiers, models, inputs[rows], 2)[1] for rows in iterate_slices(700, size)
    ]
    np.testing.assert_array_equal(np.concatenate(parts, axis=1), expected)
