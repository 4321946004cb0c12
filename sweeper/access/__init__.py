"""Opens a stored study, to run it or to read it."""
