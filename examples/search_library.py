"""Index images once, then search by name and by example: python examples/search_library.py [DIRECTORY NAME]"""

import sys
import tempfile
from pathlib import Path

import sklearn.datasets

from rfcn3000 import Detector, ObjectIndex

source, name = sys.argv[1:] or (Path(sklearn.datasets.__file__).with_name("images"), "flower")
output_directory = Path(tempfile.mkdtemp(prefix="rfcn3000-"))

detector = Detector()
print(detector.build_index(source, output_directory / "library.h5"))
index = ObjectIndex(output_directory / "library.h5", detector)
print(f"{index}\nMost frequent: {index.count_objects().most_common(5)}")

hits = index.search(name)
for hit in hits:
    print(f"{hit.class_name} {hit.confidence:.2f} in {hit.source}")

if example := next((hit for hit in hits if hit.frame is None), None):
    similar = index.search(like=example.source, box=example.xyxy, limit=16)
    index.draw_contact_sheet(similar).save(output_directory / "similar.jpg")
    print(f"Objects that resemble the first: {output_directory / 'similar.jpg'}")
