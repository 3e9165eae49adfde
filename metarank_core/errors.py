"""Errors that are the user's to fix."""


class InputError(ValueError):
    """The input cannot be used. The message names the cause and, where there is one, the remedy."""
