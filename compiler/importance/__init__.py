"""Permutation importance: the accuracy that a model loses when part of its input is shuffled."""
