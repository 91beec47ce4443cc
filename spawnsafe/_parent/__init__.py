"""What runs in the process that launches. Read launch.py first."""
