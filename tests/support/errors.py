"""A check for gradkv's errors."""

import contextlib

import pytest

import gradkv


@contextlib.contextmanager
def raises(code, *phrases):
    """Expects a `gradkv.Error` with this code, and each of `phrases` in its message."""
    with pytest.raises(gradkv.Error) as caught:
        yield
    assert caught.value.code == code, str(caught.value)
    for phrase in phrases:
        assert phrase in caught.value.message, caught.value.message
