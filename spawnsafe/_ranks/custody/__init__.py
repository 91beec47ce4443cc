"""Finding, stopping and removing all that a launch has started or created."""
