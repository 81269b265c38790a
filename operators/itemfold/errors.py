"""The one error that users are meant to read."""


class ItemfoldError(Exception):
    """A problem that a user can put right. The message is one line that says what is wrong and what to do."""
