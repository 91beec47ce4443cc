"""The parent's side of running ranks: starting them, watching them, and finding why they failed."""
