"""What passes between the parent and the ranks: the payload, results, failures and output."""
