"""Reads full-integer TFLite files."""
