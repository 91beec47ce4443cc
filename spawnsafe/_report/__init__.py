"""Puts what pickling has found into words: culprits, paths, sizes and fixes."""
