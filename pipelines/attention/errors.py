"""What the attention calls raise and warn with, beside RunError and LayoutError."""

NO_MASK_GRADIENT = "attn_mask requires a gradient, which would be as large as the scores: detach it"


class AttentionError(ValueError):
    """The arguments do not fit together, or ask for something that no engine does."""


class CacheWarning(UserWarning):
    """The plan cache could not use its folder. The result is not affected."""
