"""Signal processing that every method shares: tensors, frames, resampling, Wiener filters, scores and recordings."""
