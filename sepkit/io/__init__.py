"""Files: audio, models, mixing matrices and result folders."""
