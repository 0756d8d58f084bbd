"""The first stage: learn the source from the examples and the recording."""
