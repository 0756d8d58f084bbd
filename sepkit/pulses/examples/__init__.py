"""What the user's examples show of the source."""
