"""Policies that stop a sweep with a `Doubt` when its results would be wrong."""
