class CommandError(Exception):
    """Ends a command with its message and no traceback."""
