"""Runs a build's models: the exit rule, the predictor and its verdicts."""
