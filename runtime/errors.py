"""The exception that the command line prints as a message instead of a traceback."""


class TccError(Exception):
    """An error that the user can fix. The message names the cause and any remedy."""
