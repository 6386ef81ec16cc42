"""Implements the offloading of Simioni et al.: a blocking call per batch, with float32 tensors.

To make it a strong baseline, it uses tcc's graphs and runtime, raw bytes instead of pickles, no
publisher confirms and parsed inputs, and prints no output.
"""

from contextlib import contextmanager

import numpy as np
import pika

from tcc.runtime.artifact.manifest import load_artifact
from tcc.runtime.inference.exit_rule import get_mode_thresholds
from tcc.runtime.inference.predictor import run_tiers
from tcc.runtime.inference.tier_model import load_onnx_tier
from tcc.runtime.offload.queues import EXCHANGE

REQUESTS, RESULTS = "tcc.paper.requests", "tcc.paper.results"


@contextmanager
def _open_channel(url, queue):
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.exchange_declare(EXCHANGE, durable=True)
        channel.queue_declare(queue, durable=True, auto_delete=True)
        channel.queue_bind(queue, EXCHANGE, queue)
        yield channel


def serve_requests(build_directory, url):
    artifact = load_artifact(build_directory)
    manifest, (device, cloud) = artifact.manifest, artifact.manifest.tiers
    models, thresholds = {1: load_onnx_tier(artifact, cloud)}, manifest.get_threshold_array()
    with _open_channel(url, REQUESTS) as channel:
        for method, _, body in channel.consume(REQUESTS):
            tensor = np.frombuffer(body, np.float32).reshape(-1, device.sends.values)
            verdicts, _ = run_tiers(manifest, models, tensor.astype(device.sends.dtype), thresholds)
            channel.basic_publish(EXCHANGE, RESULTS, verdicts.predicted.tobytes())
            channel.basic_ack(method.delivery_tag)


@contextmanager
def open_client(artifact, url, batch_size):
    """Yield a function that maps inputs to predicted classes through the broker."""
    manifest = artifact.manifest
    models, thresholds = (
        {0: load_onnx_tier(artifact, manifest.tiers[0], 1)},
        get_mode_thresholds(manifest, "offload"),
    )

    def classify_batch(inputs):
        _, handoff = run_tiers(manifest, models, inputs, thresholds)
        channel.basic_publish(EXCHANGE, REQUESTS, handoff.astype(np.float32).tobytes())
        return np.frombuffer(next(deliveries)[2], np.int32)

    with _open_channel(url, RESULTS) as channel:
        deliveries = channel.consume(RESULTS, auto_ack=True)
        yield lambda inputs: np.concatenate(
            [
                classify_batch(inputs[start : start + batch_size])
                for start in range(0, len(inputs), batch_size)
            ]
        )
