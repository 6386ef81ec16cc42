"""Tests the division of flash between a model's kernels and the detector of unknown events."""

import tcc

BOARD = "nucleo-f401re"
UNKNOWN = "unknown.false_reject_rate=5%"


def estimate_costs(*settings):
    return tcc.analyze("encrypted-apps", classes=60, target=BOARD, set=settings).targets[BOARD]


def test_only_explicit_prototypes_displace_fast_kernels():
    baseline, default = estimate_costs(), estimate_costs(UNKNOWN)
    explicit = estimate_costs(UNKNOWN, "unknown.prototypes=4096")
    assert default.fits
    assert default.cycles < 1.4 * baseline.cycles
    assert explicit.layers["unknown"].flash_bytes > default.layers["unknown"].flash_bytes
