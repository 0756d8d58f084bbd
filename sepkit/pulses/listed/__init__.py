"""Pulses that a user lists, in place of those that would be detected."""
