"""The one error that is meant for a person to read."""


class KvbatonError(Exception):
    """A fault with a known cause. Its text is one line: what is wrong, the value seen, and what to do."""
