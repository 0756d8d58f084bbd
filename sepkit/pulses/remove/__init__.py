"""The third stage: take given pulses out of the audio."""
