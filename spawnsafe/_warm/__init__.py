"""Warm starts: ranks forked from a helper process that has already imported the libraries."""
