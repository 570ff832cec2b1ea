"""The error for a request that is wrong whatever the program. LayoutError is for a wrong program."""


class OptionError(ValueError):
    """An option or an IREE flag is unknown, has a bad value, or contradicts another."""
