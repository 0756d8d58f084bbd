"""The compiled part of the active set. Only this package imports Numba, and it is imported on first use."""
