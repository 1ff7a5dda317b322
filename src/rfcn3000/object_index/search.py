"""Queries on an index."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from types import SimpleNamespace
from typing import Protocol

import torch
from PIL import Image

from rfcn3000 import checkpoint, inference
from rfcn3000.checkpoint import PathLike
from rfcn3000.data.image_io import ImageLike, read_image
from rfcn3000.model.rfcn import RFCN
from rfcn3000.object_index.earlier_weights import select_index_model
from rfcn3000.object_index.extraction import embed_box
from rfcn3000.object_index.hits import Hit, draw_hits
from rfcn3000.object_index.journal import Journal
from rfcn3000.object_index.queries import create_example_query
from rfcn3000.object_index.ranking import select_detections, select_top_objects
from rfcn3000.object_index.storage import read_index_file
from rfcn3000.utils.terminal import emit_warning, escape_error_messages


class _HasModel(Protocol):
    @property
    def model(self) -> RFCN: ...


class ObjectIndex:
    """Searches a file that ``Detector.build_index`` wrote, as it was when it was opened. Threads may share it.

    Args:
        path: The index file.
        detector: A ``Detector`` with the model that built the index. The default is the pretrained model.
    """

    @escape_error_messages()
    def __init__(self, path: PathLike, detector: _HasModel | None = None) -> None:
        self._path = Path(path).expanduser().resolve()
        is_unfinished = bool(Journal(self._path).list_shards())
        hint = "If it was interrupted, repeat the build_index call or the `rfcn3000 index` command to resume it."
        if not self._path.is_file():
            if is_unfinished:
                raise FileNotFoundError(f"{path} is still being built. {hint}")
            raise FileNotFoundError(f"{path} is not an index file. Create one with build_index or `rfcn3000 index`.")
        if is_unfinished:
            emit_warning(f"{path} has an unfinished update, which is not searched. {hint}")
        self._file = read_index_file(self._path)
        self._detector = detector or SimpleNamespace(model=_load_pretrained_model())
        self._validate_class_indices(self._get_model())

    def __len__(self) -> int:
        return len(self._file.objects.get("objectness", ()))

    def __repr__(self) -> str:
        return f"ObjectIndex({len(self):,} objects in {len(self._file.files['path']):,} files)"

    @property
    def sources(self) -> list[str]:
        """The absolute paths of the indexed files."""
        return list(self._file.get_file_records())

    @torch.no_grad()
    def search(
        self,
        name: str | Iterable[str] | None = None,
        *,
        like: ImageLike | None = None,
        box: Sequence[float] | None = None,
        limit: int | None = 20,
        confidence: float = 0.25,
        max_per_file: int | None = None,
    ) -> list[Hit]:
        """Find objects by class, or by similarity to an example. Pass either ``name`` or ``like``.

        Args:
            name: One or more classes, as for ``Detector.set_classes``.
            like: An example image, as for ``Detector.predict``.
            box: The example's (x1, y1, x2, y2) in ``like``. The default is the whole image, which suits a crop.
            limit: The maximum number of hits, or None for all.
            confidence: The minimum score or similarity.
            max_per_file: The maximum number of hits in one image or video.

        Returns:
            The hits, by descending confidence.
        """
        if (name is None) == (like is None):
            raise ValueError("Pass either name, such as name='dog', or an example image as like.")
        if box is not None and like is None:
            raise ValueError("box selects the example in an image, so it needs like.")
        for key, count in (("limit", limit), ("max_per_file", max_per_file)):
            if count is not None and not (isinstance(count, Integral) and count >= 1):
                raise ValueError(f"{key} must be None or an integer of at least 1, got {count!r}.")
        inference.InferenceConfig(confidence)  # Validates it.
        model = self._get_model()
        with model.disable_autocast():
            if like is not None:
                return self._search_by_example(model, like, box, confidence, limit, max_per_file)
            scorer = inference.get_scorer(model, name)
            if not len(self):
                return []
            found = select_detections(model, scorer, self._file, confidence, limit, max_per_file)
        return [self._create_hit(row, score, scorer.names[label]) for row, score, label in zip(*found, strict=True)]

    @torch.no_grad()
    def count_objects(self, classes: str | Iterable[str] | None = None, confidence: float = 0.25) -> Counter[str]:
        """Count the boxes that ``predict`` would give each class. An object in a video counts once in each frame.

        Args:
            classes: As for ``Detector.predict``. The default is the detector's active classes.
            confidence: The minimum score.

        Returns:
            {class name: count} by descending count, without the classes that have none.
        """
        inference.InferenceConfig(confidence)  # Validates it.
        model = self._get_model()
        scorer = inference.get_scorer(model, classes)
        if not len(self):
            return Counter()
        with model.disable_autocast():
            labels = select_detections(model, scorer, self._file, confidence).labels
        return Counter(dict(Counter(scorer.names[label] for label in labels.tolist()).most_common()))

    def draw_contact_sheet(self, hits: Sequence[Hit]) -> Image.Image:
        """Draw the hits' crops in a grid. A file that is missing or has changed gets gray thumbnails, with a warning.

        Args:
            hits: From ``search``. The first 3,200 are drawn.

        Returns:
            An RGB image.
        """
        return draw_hits(hits, self._file.get_file_records())

    @escape_error_messages()
    def _get_model(self) -> RFCN:
        """Return the detector's current model. It is checked each time, because training may have changed it."""
        return select_index_model(self._detector.model, self._path, self._file.settings.model)

    def _validate_class_indices(self, model: RFCN) -> None:
        class_counts = [len(config.classes) for config in model.config.head_configs]
        limits = {"head_index": len(class_counts), "label": max(class_counts), "top_classes": max(class_counts)}
        for name, limit in limits.items() if len(self) else ():
            if not 0 <= self._file.objects[name].min() <= self._file.objects[name].max() < limit:
                raise ValueError(f"{self._path} is corrupt: objects/{name} is out of range. Delete and build it again.")

    def _search_by_example(
        self,
        model: RFCN,
        like: ImageLike,
        box: Sequence[float] | None,
        min_score: float,
        limit: int | None,
        max_per_file: int | None,
    ) -> list[Hit]:
        image, objects, configs = read_image(like), self._file.objects, model.config.head_configs
        boxes = inference.parse_boxes([0, 0, *image.size] if box is None else box, image.size, "box")
        if len(boxes) != 1:
            raise ValueError(f"box must be one x1, y1, x2, y2, got {len(boxes)} boxes.")
        if not len(self):
            return []
        query = create_example_query(embed_box(model, self._file.settings, image, boxes[0]), objects)
        found = select_top_objects(query, self._file, configs[0], min_score, limit, max_per_file)
        names = [list(config.classes) for config in configs]
        return [
            self._create_hit(row, score, names[objects["head_index"][row]][label])
            for row, score, label in zip(*found, strict=True)
        ]

    def _create_hit(self, row: int, score: float, class_name: str) -> Hit:
        _, files, images, objects = self._file
        image_index = objects["image_index"][row]
        source, frame = os.fsdecode(files["path"][images["file_index"][image_index]]), int(images["frame"][image_index])
        hit = Hit(source, tuple(objects["xyxy"][row].tolist()), float(score), class_name)
        return hit if frame < 0 else replace(hit, frame=frame, time=float(images["time"][image_index]))


def _load_pretrained_model() -> RFCN:
    device = inference.select_device(None)
    model = checkpoint.load_model(checkpoint.PRETRAINED_DIRECTORY).to(device)
    model.set_precision(*inference.select_precision("auto", device))
    return model
