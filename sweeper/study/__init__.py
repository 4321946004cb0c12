"""The study folder: its layout and its lock, and the formats of what it holds."""
