"""An index of the objects in images and videos, which answers queries without running the network again."""

from rfcn3000.object_index.builder import IndexUpdate, build_index
from rfcn3000.object_index.hits import Hit
from rfcn3000.object_index.search import ObjectIndex

__all__ = ["Hit", "IndexUpdate", "ObjectIndex", "build_index"]
