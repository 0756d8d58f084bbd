"""Instantaneous mixtures of several sources: the mixing matrix, and the multichannel Wiener filter."""
