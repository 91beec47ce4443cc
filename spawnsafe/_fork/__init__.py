"""Decides whether a launch may fork, and makes a forked rank behave as a spawned one. Read fallback.py first."""
