"""Find, label and rebuild the pulses of a repeating source in an unknown background."""
