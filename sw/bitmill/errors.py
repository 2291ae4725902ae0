"""The errors that users see."""


class BitmillError(Exception):
    """A mistake that the user can mend. The message names their thing, the cause and a way out."""


class MismatchError(BitmillError):
    """A back end disagreed with the golden model, or hung."""
