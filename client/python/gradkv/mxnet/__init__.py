"""gradkv behind the interface of MXNet's KVStore."""

from gradkv.mxnet._kvstore import create

__all__ = ["create"]
