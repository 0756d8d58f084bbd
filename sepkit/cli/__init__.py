"""The two Hydra commands."""

import gc

# Importing the rest would set off several searches for garbage among torch's objects, of a tenth of a second each.
gc.freeze()
