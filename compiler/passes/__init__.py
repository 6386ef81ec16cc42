"""Passes that rewrite a float model."""
