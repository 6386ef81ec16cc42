"""Int8 models: range calibration, exact integer arithmetic, bounds and pruning."""
