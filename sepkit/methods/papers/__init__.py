"""The two papers' methods, and those that they compare themselves with."""
