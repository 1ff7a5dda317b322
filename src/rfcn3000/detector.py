"""The public interface."""

import pickle
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any, Literal, Self

import torch
from PIL import Image

from rfcn3000 import checkpoint, evaluation, inference, object_index
from rfcn3000.checkpoint import PathLike
from rfcn3000.data.image_io import ImageLike, list_images, read_image
from rfcn3000.data.live_video import DEFAULT_RECONNECT_TIMEOUT
from rfcn3000.data.selection import ClassSelection
from rfcn3000.data.streaming import FrameSequence, OnError, Source, stream_images
from rfcn3000.detections import Detections
from rfcn3000.few_shot import add_few_shot_class
from rfcn3000.inference import ImageSize, InferenceConfig, Precision
from rfcn3000.model.presets import create_preset_config, parse_class_names, validate_preset
from rfcn3000.model.rfcn import RFCN
from rfcn3000.score_maps import draw_score_maps
from rfcn3000.superclasses.mapping import SuperclassAssignment, SuperclassChoice, assign_superclasses
from rfcn3000.tracking import ObjectTracker, TrackingConfig
from rfcn3000.training import Callback, TrainingResult, fine_tune
from rfcn3000.training.config import Recipe, TrainingOverrides
from rfcn3000.training.datasets import DataSource
from rfcn3000.training.transfer import replace_classes
from rfcn3000.utils.file_io import OVERWRITE_HINT, require_new_path
from rfcn3000.vocabulary.lookup import normalize_class_name


class Detector:
    """Detects and classifies objects in images.

    Args:
        model: A directory that ``save`` wrote, or "hf-hub:user/name". The default is the pretrained weights.
        device: A torch device. The default is CUDA if there is a GPU, else the CPU.
        backbone: A directory with the backbone's model.safetensors, for use without Hugging Face.
        precision: The backbone's. "auto" is int8 on an x86-64 CPU, else bfloat16 where the hardware has it, else
            float32.
    """

    _model: RFCN
    _own_paths: frozenset[Path] = frozenset()  # The model files that it was loaded from or saved to.

    def __init__(
        self,
        model: PathLike | None = None,
        device: str | torch.device | None = None,
        *,
        backbone: PathLike | None = None,
        precision: Precision = "auto",
    ) -> None:
        selected_device = self._configure_device(device, backbone, precision)
        source = checkpoint.PRETRAINED_DIRECTORY if model is None else model
        self._set_model(checkpoint.load_model(source, backbone), selected_device)
        if model is not None:
            self._own_paths = frozenset([checkpoint.get_model_path(model)])

    @classmethod
    def from_preset(
        cls,
        name: str,
        classes: Iterable[str],
        superclasses: SuperclassChoice | None = None,
        *,
        resnet: str = "resnet50",
        deformable: bool = False,
        bins: int = 7,
        device: str | torch.device | None = None,
        backbone: PathLike | None = None,
        precision: Precision = "auto",
    ) -> Self:
        """Build one of the papers' detectors.

        Args:
            name: "rfcn3000", or "rfcn", which has K = C.
            classes: Any names, or a named list such as "voc". ``train`` replaces them with the dataset's.
            superclasses: For "rfcn3000": a K, a map or a map's file. The default is K = 1.
            resnet: timm's name for the pretrained backbone, such as "resnet101".
            deformable: Whether conv5 has deformable convolutions.
            bins: P, the number of bins along each side of an RoI.
            device: As for ``Detector``.
            backbone: As for ``Detector``.
            precision: As for ``Detector``.

        Returns:
            A detector with untrained heads.
        """
        validate_preset(name, superclasses is not None, bins)
        names, detector = parse_class_names(classes), cls.__new__(cls)
        selected_device = detector._configure_device(device, backbone, precision)
        config = create_preset_config(name, checkpoint.pin_resnet(resnet, deformable, backbone), names, bins)
        if superclasses is not None:
            assignment = assign_superclasses(superclasses, names)
            config = replace(config, superclass_of=assignment.superclass_of, grouping=assignment.origin)
        detector._set_model(RFCN(config, checkpoint.load_backbone(config.backbone, backbone)), selected_device)
        return detector

    def __repr__(self) -> str:
        return f"Detector({len(self.classes)} classes, device={str(self.device)!r})"

    def __getstate__(self) -> bytes:
        """Pickle by value. multiprocessing would open a file for each tensor, more than a fork server accepts."""
        return pickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    @property
    def model(self) -> RFCN:
        """The ``nn.Module`` that this detector runs. ``train``, ``add_class`` and ``reset_classes`` replace it."""
        return self._model

    @property
    def device(self) -> torch.device:
        """The device of the model."""
        return self._model.device

    @property
    def classes(self) -> list[str]:
        """The names of the active classes. ``class_id`` indexes this list."""
        return list(self._model.class_scorer.names)

    def set_classes(self, classes: str | Iterable[str] | None) -> None:
        """Detect only these classes. No class's score changes.

        Args:
            classes: Names, synonyms, WordNet ids, "coco", "voc", "imagenet", "lvis" or "objects". None restores all.
        """
        model = self._model
        model.class_scorer = inference.create_scorer(model, classes)

    def reset_classes(self, classes: Iterable[str]) -> None:
        """Replace the classifier with one for exactly these classes, to train ``model`` in a loop of your own.

        Args:
            classes: Any names. One that the model knows keeps its weights, and any other starts from zeros.
        """
        model, names = self._model, parse_class_names(classes)
        assignment = assign_superclasses(1, names)
        if model.config.grouping == "one each":
            assignment = SuperclassAssignment(list(range(len(names))), "one each")
        self._model = replace_classes(model, names, [None] * len(names), assignment)

    def add_class(
        self,
        name: str,
        photos: ImageLike | Iterable[ImageLike],
        boxes: Sequence[Any] | None = None,
        *,
        counterexamples: ImageLike | Iterable[ImageLike] = (),
    ) -> None:
        """Learn one more class from a few images, and append it to ``classes``. No other class's score changes.

        Args:
            name: The new class's name.
            photos: An image, a list of them, a directory or a glob.
            boxes: For each image: its box (x1, y1, x2, y2), a list of boxes, or None. Without a box, the object is
                assumed to be a salient one that resembles those in the other images.
            counterexamples: Images, in the same forms, of similar objects that are not of this class.
        """
        if not isinstance(name, str) or not (name := name.strip()):
            raise ValueError(f"name must be a non-empty string, got {name!r}.")
        model = self._model
        known_names = (known for config in model.config.head_configs for known in config.all_classes)
        if normalize_class_name(name) in map(normalize_class_name, [*known_names, *self.classes]):
            raise ValueError(f"{name!r} is already a class. Choose a new name, such as {f'my {name}'!r}.")
        self._model = add_few_shot_class(model, name, list_images(photos), boxes, list_images(counterexamples))

    def predict(
        self,
        image: ImageLike,
        confidence: float = 0.25,
        max_detections: int = 100,
        image_size: ImageSize = None,
        *,
        classes: str | Iterable[str] | None = None,
        iou_threshold: float | None = None,
        accurate: bool = False,
        tile_size: int | None = None,
        runner_ups: int = 3,
        embeddings: bool = False,
        bgr: bool = False,
    ) -> Detections:
        """Detect objects in one image.

        Args:
            image: A path, encoded bytes, a binary file, a PIL image, an array or a tensor.
            confidence: The minimum score.
            max_detections: The maximum number of boxes.
            image_size: The maximum long side of the network input. The default is the model's. With a list, the
                network runs at each of those sizes, and the boxes are merged.
            classes: As for ``set_classes``, but for this call only. ``class_id`` then indexes these classes.
            iou_threshold: The overlap above which NMS drops the lower-scoring box. The default is the model's.
            accurate: Use test-time augmentation at three scales, which is about four times the work.
            tile_size: For a very large image: also run on overlapping tiles of this many of its pixels.
            runner_ups: The number of alternative classes to return for each box.
            embeddings: Whether to return each box's embedding.
            bgr: Whether an array or tensor has OpenCV's channel order.

        Returns:
            The detections, by descending score.
        """
        config = InferenceConfig(
            confidence, max_detections, image_size, accurate, tile_size, runner_ups, 1, iou_threshold, embeddings
        )
        model = self._model
        return inference.predict_image(model, inference.get_scorer(model, classes), image, config, bgr)

    def stream(
        self,
        source: Source,
        confidence: float = 0.25,
        max_detections: int = 100,
        image_size: ImageSize = None,
        *,
        classes: str | Iterable[str] | None = None,
        iou_threshold: float | None = None,
        accurate: bool = False,
        tile_size: int | None = None,
        runner_ups: int = 3,
        embeddings: bool = False,
        bgr: bool = False,
        batch_size: int = 1,
        on_error: OnError | None = None,
        progress: bool = True,
        frame_stride: int = 1,
        reconnect_timeout: float = DEFAULT_RECONNECT_TIMEOUT,
    ) -> Generator[Detections, None, None]:
        """Run ``predict``, whose options it shares, on a sequence of images.

        Args:
            source: A directory, a glob, a video, a camera index, a stream URL, or an iterable of images and videos.
            batch_size: The number of images to decode and run together. 16 or 32 is faster than 1.
            on_error: Receives the error of each unreadable file, which is then skipped. The default warns, unless
                ``source`` is a single file or live, whose error is raised.
            progress: Whether to show a progress bar in a terminal or notebook.
            frame_stride: Use only the frames whose index is a multiple of it. Image files are never skipped.
            reconnect_timeout: For how many seconds to retry after losing a camera or a stream.

        Returns:
            A generator of each image's or frame's detections.
        """
        config = InferenceConfig(
            confidence,
            max_detections,
            image_size,
            accurate,
            tile_size,
            runner_ups,
            batch_size,
            iou_threshold,
            embeddings,
        )
        names = inference.parse_classes(classes)
        input_config = self._model.get_input_config(inference.get_scorer(self._model, names))
        images = stream_images(
            source,
            config.get_decode_size(input_config),
            bgr,
            on_error,
            progress,
            batch_size,
            frame_stride=frame_stride,
            reconnect_timeout=reconnect_timeout,
        )

        def generate_detections() -> Generator[Detections, None, None]:
            with closing(images):
                for batch in batched(images, batch_size):
                    model = self._model
                    yield from inference.predict_batch(model, inference.get_scorer(model, names), batch, config)

        return generate_detections()

    def track(
        self,
        source: Source,
        confidence: float = 0.25,
        *,
        classes: str | Iterable[str] | None = None,
        min_frames: int = 3,
        lost_timeout: float = 2.0,
        **options: Any,
    ) -> Generator[Detections, None, None]:
        """Run ``stream``, and give each object one id and one class across frames. It needs the track extra.

        Args:
            source: As for ``stream``. The image files in one directory are the frames of one video.
            confidence: The minimum score of a box that is tracked.
            classes: As for ``predict``.
            min_frames: The number of consecutive frames that an object needs to get an id, except in the first frame.
            lost_timeout: For how many seconds a track can be resumed after its last box.
            options: Any other options of ``stream``, such as ``image_size`` and ``frame_stride``.

        Returns:
            A generator of each frame's detections, with ``tracker_id``.
        """
        names = inference.parse_classes(classes)
        tracker = ObjectTracker(inference.get_scorer(self._model, names), TrackingConfig(min_frames, lost_timeout))
        return tracker.track_frames(self.stream(FrameSequence(source), confidence, classes=names, **options))

    def build_index(
        self,
        source: PathLike | Iterable[PathLike],
        path: PathLike,
        *,
        image_size: int | None = None,
        min_objectness: float | None = None,
        frame_stride: int | None = None,
        batch_size: int = 8,
        overwrite: bool = False,
        remove_missing: bool = False,
        on_error: OnError | None = None,
        progress: bool = True,
    ) -> object_index.IndexUpdate:
        """Store every object in images and videos, for ``ObjectIndex`` to search. The active classes do not matter.

        A later call adds only new and changed files, removes deleted ones, and resumes an interrupted call. For
        ``image_size``, ``min_objectness`` and ``frame_stride``, None selects the existing index's value.

        Args:
            source: One or more files, directories or globs.
            path: The HDF5 file to create or update.
            image_size: As for ``predict``, but not a list.
            min_objectness: Boxes below it are not stored. The default is 0.1.
            frame_stride: The interval between the indexed frames of a video. The default is 30.
            batch_size: As for ``stream``.
            overwrite: Whether to replace an index that has another model or other settings.
            remove_missing: Whether to remove all missing files, even those whose disk seems to be unmounted.
            on_error: Receives the error of each unreadable file, which is then skipped. The default warns.
            progress: As for ``stream``.

        Returns:
            The numbers of indexed, unchanged, unreadable and removed files.
        """
        return object_index.build_index(
            self._model,
            source,
            path,
            image_size=image_size,
            min_objectness=min_objectness,
            frame_stride=frame_stride,
            batch_size=batch_size,
            overwrite=overwrite,
            remove_missing=remove_missing,
            on_error=on_error,
            progress=progress,
        )

    def plot_score_maps(self, image: ImageLike, box: Sequence[float] | None = None) -> Image.Image:
        """Draw the position-sensitive score maps under a box.

        Args:
            image: As for ``predict``.
            box: (x1, y1, x2, y2). The default is the highest-scoring detection.

        Returns:
            A grid of the P x P maps.
        """
        image = read_image(image)
        if box is None:
            box = self.predict(image, confidence=0, max_detections=1).xyxy.ravel().tolist()
        return draw_score_maps(self._model, image, box)

    def train(
        self,
        data: DataSource,
        output: PathLike | None = None,
        epochs: int | None = None,
        classes: ClassSelection | None = None,
        superclasses: SuperclassChoice | None = None,
        resume: bool = False,
        *,
        validation_data: DataSource | None = None,
        image_size: int | None = None,
        batch_size: int | None = None,
        rate: float | None = None,
        recipe: Recipe | None = None,
        train_backbone: bool | None = None,
        ohem: bool | None = None,
        mirror: bool | None = None,
        mosaic: float | None = None,
        copy_paste: float | None = None,
        scale_jitter: float | None = None,
        early_stopping_epochs: int | None = None,
        callbacks: Sequence[Callback] = (),
        seed: int | None = None,
    ) -> TrainingResult:
        """Fine-tune on a dataset's classes, and load the best checkpoint. None selects a default that suits the data.

        Args:
            data: The root, JSON file or YAML file of a COCO, VOC or YOLO dataset. Or a map-style torch ``Dataset`` of
                (image, target), with images as for ``predict`` and targets as for ``model.compute_losses``.
            output: The run directory, which ``Detector(output)`` opens. The default is a new one under runs/.
            epochs: The number of passes over the training images.
            classes: For a path: the names to keep, or {new name: old names} to merge. For a torch ``Dataset``: the
                names that its labels index.
            superclasses: A K, a map or a map's file.
            resume: Resume the run in ``output``, if there is one.
            validation_data: A path or a torch ``Dataset``. The default is the validation split of ``data``, or a
                held-out part of it.
            image_size: The long side of the network input.
            batch_size: Images per step, over all processes.
            rate: The peak learning rate.
            recipe: "quick", or for a preset the papers' "joint" or "four-step".
            train_backbone: Whether to train the backbone too.
            ohem: Whether to use online hard example mining.
            mirror: Whether to flip images horizontally in every other epoch.
            mosaic: The probability that a sample is a mosaic of four images.
            copy_paste: The probability that objects from another image are pasted into a sample.
            scale_jitter: The maximum factor by which a sample is enlarged or reduced. 1 disables it.
            early_stopping_epochs: Validate after every epoch, and stop after this many without an improvement.
            callbacks: Functions that receive a ``TrainingEvent``.
            seed: Seeds the sample order, the augmentation and dropout.

        Returns:
            The run directory, the best validation metrics and the history.
        """
        overrides = TrainingOverrides(
            epochs=epochs,
            image_size=image_size,
            batch_size=batch_size,
            rate=rate,
            recipe=recipe,
            train_backbone=train_backbone,
            ohem=ohem,
            mirror=mirror,
            seed=seed,
            mosaic=mosaic,
            copy_paste=copy_paste,
            scale_jitter=scale_jitter,
            early_stopping_epochs=early_stopping_epochs,
        )
        model, backbone = self._model, self._backbone_directory
        result = fine_tune(
            model, backbone, data, validation_data, output, classes, superclasses, resume, overrides, callbacks
        )
        self._set_model(checkpoint.load_model(result.folder, backbone), model.device)
        self._own_paths |= {checkpoint.get_model_path(result.folder)}
        return result

    def evaluate(
        self,
        data: PathLike,
        split: str | None = None,
        image_size: ImageSize = None,
        classes: ClassSelection | None = None,
        *,
        accurate: bool = False,
        tile_size: int | None = None,
    ) -> evaluation.Metrics:
        """Measure average precision on a dataset, with the dataset's classes active.

        Args:
            data: A dataset's path, as for ``train``.
            split: The split's name. The default is validation, else test, else all images. The images that the
                model was trained on are excluded, unless this names the training split.
            image_size: As for ``predict``.
            classes: As for ``train``.
            accurate: As for ``predict``.
            tile_size: As for ``predict``.

        Returns:
            COCO's and VOC's metrics, overall and for each class.
        """
        config = InferenceConfig(image_size=image_size, accurate=accurate, tile_size=tile_size)
        return evaluation.evaluate(self._model, data, split, config, classes)

    def save(self, folder: PathLike, overwrite: bool = False) -> None:
        """Store the model and its active classes.

        Args:
            folder: The directory, which ``Detector(folder)`` opens.
            overwrite: Whether to replace a model that this detector was neither loaded from nor saved to.
        """
        path = checkpoint.get_model_path(folder)
        checkpoint.save_model(self._model, folder, overwrite or path in self._own_paths)
        self._own_paths |= {path}

    def export(
        self,
        path: PathLike,
        confidence: float = 0.25,
        max_detections: int = 100,
        image_size: int | None = None,
        *,
        precision: Literal["float32", "int8"] = "float32",
        batched: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Write one ONNX file, from pixels to final boxes, for the active classes.

        Args:
            path: A file name that ends in .onnx.
            confidence: As for ``predict``.
            max_detections: As for ``predict``.
            image_size: As for ``predict``, but not a list.
            precision: With "int8", the file is a third of the size, and faster on a CPU.
            batched: Whether the input is a batch of images of one size, instead of one image.
            overwrite: Whether to replace an existing file.
        """
        from rfcn3000.export import export_onnx

        InferenceConfig(confidence, max_detections, image_size)  # Validates them.
        if not overwrite:
            require_new_path(path, OVERWRITE_HINT)
        options = confidence, max_detections, image_size
        export_onnx(self._model, self._backbone_directory, path, *options, precision, batched)

    def _configure_device(
        self, device: str | torch.device | None, backbone: PathLike | None, precision: Precision
    ) -> torch.device:
        selected_device, self._backbone_directory = inference.select_device(device), backbone
        self._precision = inference.select_precision(precision, selected_device)
        return selected_device

    def _set_model(self, model: RFCN, device: torch.device) -> None:
        model.to(device).set_precision(*self._precision)
        self._model = model  # Each call reads it once, so no thread combines one model with another's classes.
