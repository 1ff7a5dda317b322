"""Cluster visually similar classes. docs/how-to/superclasses.md describes the method."""

from rfcn3000.superclasses.mapping import build_superclasses
from rfcn3000.superclasses.superclass_map import Superclasses

__all__ = ["Superclasses", "build_superclasses"]
