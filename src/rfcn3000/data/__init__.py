"""Readers for images, videos and annotated datasets."""
