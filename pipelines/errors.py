"""What a call raises and warns with, beside LayoutError, which is for a wrong program."""


class OptionError(ValueError):
    """An option or an IREE flag is unknown, has a bad value, or contradicts another."""


class CompileWarning(UserWarning):
    """A warning or remark from a compile that succeeded."""
