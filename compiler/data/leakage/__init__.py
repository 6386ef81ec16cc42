"""Detect columns and byte ranges that reveal the label without describing the traffic."""
