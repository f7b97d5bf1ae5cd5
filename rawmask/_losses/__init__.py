"""The public losses, and their result."""
