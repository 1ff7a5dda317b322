"""Cluster visually similar classes: python examples/superclasses.py [DIRECTORY]

DIRECTORY has one subdirectory of images per class, or is a detection dataset. Without it, the default vocabulary is
clustered.
"""

import sys
import tempfile
from pathlib import Path

from rfcn3000 import Superclasses, build_superclasses

output_directory = Path(tempfile.mkdtemp(prefix="rfcn3000-"))

if len(sys.argv) > 1:
    data, features_path = sys.argv[1], output_directory / "means.h5"
    class_count = len(build_superclasses(data, k=1, features=features_path, per_class=20).superclass_of)
    superclasses = build_superclasses(features_path, k=round(class_count**0.5))  # Reuses the cached class means.
    superclasses.contact_sheet(data).save(output_directory / "groups.png")
    print(superclasses)
else:
    superclasses = build_superclasses(None, k=200)
    for name in ("beagle", "fire engine", "violin"):
        (group,) = (members for members in superclasses.groups.values() if name in members)
        print(f"{name} shares a superclass with {', '.join(other for other in group if other != name)}\n")

superclasses.save(output_directory / "groups.json")
print(f"{Superclasses.load(output_directory / 'groups.json')!r}, saved in {output_directory}")
