"""Labelled data sets: loading, splitting and auditing them."""
