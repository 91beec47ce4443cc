"""Objects to bytes and back. Nothing here starts a process."""
