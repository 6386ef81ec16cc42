"""Early-exit cascades: partitioning by tier, calibration, exit costs and threshold search."""
