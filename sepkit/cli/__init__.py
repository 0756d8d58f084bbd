"""The two Hydra commands."""
