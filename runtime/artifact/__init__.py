"""Reads and writes build directories: the manifest and the files that it lists."""
