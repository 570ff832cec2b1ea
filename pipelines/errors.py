"""What a call raises and warns with, beside LayoutError, which is for a wrong program."""


class OptionError(ValueError):
    """An option or an IREE flag is unknown, has a bad value, or contradicts another."""


class AttentionError(ValueError):
    """The arguments do not fit together, or ask for something that no engine does."""


class CacheWarning(UserWarning):
    """The plan cache could not use its folder. The result is not affected."""


class FallbackWarning(UserWarning):
    """A PyTorch model's attention takes a slower way than it might. The result is not affected."""
