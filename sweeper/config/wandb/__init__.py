"""W&B sweep files, and the parts of a search that only they can express."""
