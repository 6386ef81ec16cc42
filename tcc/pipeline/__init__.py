"""The stages of a build or a search, their cache, and the directory that they write."""
