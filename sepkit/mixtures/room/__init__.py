"""Sources in a room: each has a spatial covariance at every frequency, found with no geometry given."""
