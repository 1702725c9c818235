"""The two ways a command can fail. Each message names the cause and the remedy."""


class MacbenchError(Exception):
    """Base of every error that macbench raises on purpose."""


class InputError(MacbenchError):
    """What the user asked for cannot be done as asked (exit code 2)."""


class RunError(MacbenchError):
    """An engine, a server or the machine failed (exit code 1)."""
