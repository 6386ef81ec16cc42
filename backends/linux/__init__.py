"""Generates the shared library that the edge agent runs."""
