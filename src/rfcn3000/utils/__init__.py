"""File and thread utilities."""
