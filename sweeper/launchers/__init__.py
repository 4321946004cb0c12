"""Launchers provide the keepers that run attempts, here or on a Ray cluster."""
