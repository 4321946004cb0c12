"""Modules for the Pythons that a command starts, which get this folder on their PYTHONPATH."""
