"""Calls the shared library that a build carries, through ctypes."""
