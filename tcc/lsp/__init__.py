"""The language server for specs."""
