"""The errors for what keras_gtar's layout cannot do."""

from trajstore.errors import FormatError, UsageError


def cannot(title: object, purpose: str) -> UsageError:
    return UsageError(
        f"{title}: keras_gtar's layout cannot {purpose}. Write a new .tar instead, or make one of "
        "an existing archive with 'trajstore convert'."
    )


def not_at_a_url(title: str) -> FormatError:
    return FormatError(
        f"{title}: keras_gtar's layout cannot be read by byte ranges. Download it; 'trajstore "
        "convert' makes a .tar that can."
    )
