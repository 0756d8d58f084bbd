"""Separate sounds by sparse modelling, as batched PyTorch operations on the CPU or CUDA."""

import gc

# Importing torch makes many objects and no garbage, and searching them for some would add a fifth to its time.
_collecting = gc.isenabled()
gc.disable()
try:
    from sepkit.api import Result, separate, separate_many, train
    from sepkit.dictionaries.source_model import SourceModel
    from sepkit.errors import InputError
finally:
    if _collecting:
        if not gc.get_freeze_count():  # this moves them to the oldest generation, unsearched
            gc.freeze()
            gc.unfreeze()
        gc.enable()

__version__ = "0.2.0"
__all__ = ["InputError", "Result", "SourceModel", "separate", "separate_many", "train"]
