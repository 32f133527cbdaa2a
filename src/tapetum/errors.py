"""The errors that a user can act on."""


class UserError(Exception):
    """A mistake in the config, data, reward or checkpoint. The command line prints it and exits 2."""


class RowError(UserError):
    """One row of a dataset cannot be used."""


class PromptTooLong(RowError):
    """The row is sound, but its prompt is over `data.max_prompt_tokens`."""


def printable(text: str) -> str:
    """Control characters in a row or a response must not act on the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
