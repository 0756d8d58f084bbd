"""Separate sounds by sparse modelling, as batched PyTorch operations on the CPU or CUDA."""

from sepkit.api import Result, separate, separate_many, train
from sepkit.dictionaries.source_model import SourceModel
from sepkit.errors import InputError

__version__ = "0.2.0"
__all__ = ["InputError", "Result", "SourceModel", "separate", "separate_many", "train"]
