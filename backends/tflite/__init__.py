"""Writes full-integer TFLite files."""
