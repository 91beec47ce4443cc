"""`inherit`: finds what the parent has set, and sets it in a child. Start reading at snapshot.py."""
