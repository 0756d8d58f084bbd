"""One file from disk to disk; many files; workers and their devices."""
