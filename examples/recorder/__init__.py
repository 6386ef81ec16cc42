"""Records the sample captures. See `__main__`."""
