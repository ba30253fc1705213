"""The one exception type."""

from __future__ import annotations


class Error(RuntimeError):
    """Every failure of gradkv. Branch on `code`; the message gives the cause and the fix."""

    __module__ = "gradkv"

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)  # Both, so that it survives pickling between processes.
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"
