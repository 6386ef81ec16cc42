"""Compiles, links, emulates and verifies generated C as firmware."""
