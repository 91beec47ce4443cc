"""What runs inside a rank, and inside the processes that it starts."""
