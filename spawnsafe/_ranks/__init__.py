"""Processes: how a payload reaches them, what they run, and how they are watched and stopped."""
