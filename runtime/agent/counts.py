"""Counts the agent's verdicts by name, so that the totals continue across an upgrade."""

from collections import Counter, defaultdict

import numpy as np
from numpy.typing import NDArray

from tcc.runtime.artifact.manifest import Manifest
from tcc.runtime.inference.verdicts import Verdicts
from tcc.runtime.service import LATENCY_BUCKETS


class VerdictCounts:
    def __init__(self) -> None:
        self.events = self.offloaded = self.rejected = self.fallbacks = 0
        self.by_exit_and_class = Counter[tuple[str, str]]()
        self.latency_histograms: dict[str, NDArray[np.int64]] = {}  # by tier
        self.seconds_by_tier = defaultdict[str, float](float)

    def add_names(self, manifest: Manifest) -> None:
        """Start the counts of `manifest`'s exits, classes and tiers at zero."""
        pairs = ((exit_name, name) for exit_name in manifest.exits for name in manifest.classes)
        self.by_exit_and_class.update(dict.fromkeys(pairs, 0))
        for tier in manifest.tiers:
            self.latency_histograms.setdefault(tier.name, np.zeros(len(LATENCY_BUCKETS) + 1, int))

    def count_verdicts(
        self, manifest: Manifest, verdicts: Verdicts, latency_seconds: float, is_fallback: bool
    ) -> None:
        self.events += len(verdicts)
        self.rejected += int(np.count_nonzero(verdicts.rejected))
        self.fallbacks += is_fallback * len(verdicts)
        exits, classes = manifest.exits, manifest.classes
        cells = np.bincount(verdicts.exit * len(classes) + verdicts.predicted)
        for cell in np.flatnonzero(cells).tolist():
            exit_index, class_index = divmod(cell, len(classes))
            self.by_exit_and_class[exits[exit_index], classes[class_index]] += int(cells[cell])
        bucket = np.searchsorted(LATENCY_BUCKETS, latency_seconds)
        for tier, count in zip(manifest.tiers, np.bincount(verdicts.tier).tolist(), strict=False):
            self.latency_histograms[tier.name][bucket] += count
            self.seconds_by_tier[tier.name] += count * latency_seconds
