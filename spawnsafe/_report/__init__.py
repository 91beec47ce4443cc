"""What a pass has found, in words: culprits, paths, sizes and fixes."""
