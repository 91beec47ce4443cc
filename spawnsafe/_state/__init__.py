"""Fork's start: finds what the parent has set, and sets it in a child. Start reading at parent_state.py."""
