"""Basis pursuit: the ℓ1 linear programme and its derivative."""
