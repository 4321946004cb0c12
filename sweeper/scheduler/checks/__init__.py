"""Policies that watch for mistakes: with a `Doubt` if results would be wrong, or a warning."""
