"""The gate that decides whether fork is safe, and what makes a forked rank look spawned."""
