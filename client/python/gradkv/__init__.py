"""A key-value store that sums gradients and runs the optimizer where the data lives."""

from gradkv._core import __version__
from gradkv._errors import Error
from gradkv._initializers import Constant, Normal, Uniform
from gradkv._optimizers import SGD, AdaGrad, Adagrad, Adam, AdamW, Lion, RMSProp, RMSprop, Sum
from gradkv._store import Handle, Store, create

__all__ = [
    "SGD",
    "AdaGrad",
    "Adagrad",
    "Adam",
    "AdamW",
    "Constant",
    "Error",
    "Handle",
    "Lion",
    "Normal",
    "RMSProp",
    "RMSprop",
    "Store",
    "Sum",
    "Uniform",
    "__version__",
    "create",
]
