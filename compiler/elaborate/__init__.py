"""Converts a spec's model to a graph."""
