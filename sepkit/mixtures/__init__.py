"""Mixtures of several sources: instantaneous ones with their mixing matrix, rooms, and the choice between them."""
