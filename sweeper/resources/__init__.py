"""GPUs, and what is known to fit in memory."""
