"""The prefix that keeps one core's Verilog modules, files and C names apart from another's."""

import re

from bitmill.errors import BitmillError

DEFAULT_NAME = "bitmill"
NAME_PATTERN = r"^[A-Za-z](_?[A-Za-z0-9]){0,63}$"
"""C reserves a leading underscore, and C++ a double one."""


def checked_name(name: str) -> str:
    """Refuse a name that cannot begin an identifier in both Verilog and C."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise BitmillError(
            f"{name!r} cannot begin the names in Verilog and C. Give up to 64 ASCII letters and "
            "digits, starting with a letter, with single underscores between them: wake_word."
        )
    return name


def renamed(source: str, name: str) -> str:
    """Put `name` for the prefixes ``bitmill_`` and ``BITMILL_`` in Verilog, C or a file name."""
    prefixes = {f"{DEFAULT_NAME}_": f"{name}_", f"{DEFAULT_NAME.upper()}_": f"{name.upper()}_"}
    return re.sub(rf"\b({'|'.join(prefixes)})", lambda found: prefixes[found[0]], source)
