"""What a reader raises deep inside a file. Its entry point adds which kind of file is damaged, and the cure."""


class DamageError(Exception):
    """The message is the cause, in words for the user."""
