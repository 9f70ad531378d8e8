"""Why an export was not written."""


class ExportError(Exception):
    """The message is one line, ready to show."""


class FileInTheWayError(ExportError):
    """The file exists, and `force` would replace it."""


def quoted(path: object) -> str:
    """A path for a message, which a line break in the name must not split."""
    name = str(path)
    return name if name.isprintable() else repr(name)
