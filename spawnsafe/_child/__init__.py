"""What runs in a rank or a worker."""
