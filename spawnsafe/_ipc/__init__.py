"""What the parent and its children share: the protocol between them, and the files and pipes that carry it."""
