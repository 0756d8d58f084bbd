"""From a checked request to separated blocks."""
