"""Decides whether a launch may fork, and sets a forked rank up. Read fallback.py first."""
