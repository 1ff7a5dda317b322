"""Class names and their WordNet hierarchy."""
