"""The steps of a prediction: tile, resize, batch, run the model, and merge."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched, chain

import numpy as np
import torch

from rfcn3000.data.image_io import DecodedImage, ImageLike, decode_image
from rfcn3000.detections import Detections
from rfcn3000.inference.config import InferenceConfig
from rfcn3000.inference.execution import distribute_images, run_network
from rfcn3000.inference.preprocess import ScaledImage
from rfcn3000.inference.tiling import Tile, create_full_image_tile, generate_tiles, merge_predictions
from rfcn3000.inference.tta import create_tta_predictor
from rfcn3000.model.boxes import clip_boxes
from rfcn3000.model.class_scorer import ClassScorer
from rfcn3000.model.postprocess import Predictions, RoiPredictions
from rfcn3000.model.rfcn import RFCN

_DEFAULT_CONFIG = InferenceConfig()


def predict_image(
    model: RFCN, scorer: ClassScorer, image: ImageLike, config: InferenceConfig = _DEFAULT_CONFIG, bgr: bool = False
) -> Detections:
    """Decode one image, and run ``predict_batch`` on it."""
    decode_size = config.get_decode_size(model.get_input_config(scorer))
    return predict_batch(model, scorer, [decode_image(image, decode_size, bgr)], config)[0]


@torch.inference_mode()
def predict_batch(
    model: RFCN, scorer: ClassScorer, images: Sequence[DecodedImage], config: InferenceConfig
) -> list[Detections]:
    """Detect objects in several images.

    Args:
        model: The network.
        scorer: Holds the active classes.
        images: Their count also limits how many tiles or scales run at once.
        config: The options.

    Returns:
        The detections of each image.
    """
    model_config = config.apply_iou_threshold(model.get_input_config(scorer))
    inputs = (
        (index, tile, ScaledImage(tile.image, tile.full_size, scale_factor))
        for index, image in enumerate(images)
        for tile in _generate_all_tiles(image, config.tile_size)
        for scale_factor in config.get_scale_factors(model_config, tile.full_size)
    )
    parts: list[list[Predictions]] = [[] for _ in images]
    windows: list[list[torch.Tensor]] = [[] for _ in images]
    with model.disable_autocast():
        for batch in batched(inputs, len(images)):
            results = _predict_scaled_images(model, scorer, [scaled for *_, scaled in batch], config)
            for (index, tile, _), predictions in zip(batch, results, strict=True):
                parts[index].append(tile.map_to_image(predictions) if config.tile_size else predictions)
                windows[index].append(tile.window)
        nested_iou = 1 if config.tile_size is None else model_config.nested_iou
        merged = [
            merge_predictions(own, torch.stack(own_windows), scorer, model_config.nms_iou, nested_iou)
            if config.needs_merging
            else own[0]
            for own, own_windows in zip(parts, windows, strict=True)
        ]
    limit = slice(config.max_detections)
    return [_create_detections(own.select(limit), scorer, image) for own, image in zip(merged, images, strict=True)]


def _generate_all_tiles(image: DecodedImage, tile_size: int | None) -> Iterator[Tile]:
    tiles = generate_tiles(image.image, tile_size) if tile_size else ()
    return chain(tiles, [create_full_image_tile(image.reduced, image.image.size)])


def _predict_scaled_images(
    model: RFCN, scorer: ClassScorer, images: Sequence[ScaledImage], config: InferenceConfig
) -> list[Predictions]:
    """Return each image's detections, on the CPU and in the pixels of its ``full_size``."""
    predict = _predict_with_tta if config.accurate else _predict_in_batches
    return distribute_images(lambda own: predict(model, scorer, own, config), images, model.device)


def _predict_in_batches(
    model: RFCN, scorer: ClassScorer, images: Sequence[ScaledImage], config: InferenceConfig
) -> list[Predictions]:
    def detect(features: Sequence[torch.Tensor], sizes: torch.Tensor) -> Predictions:
        def predict(head_index: int, threshold: float) -> RoiPredictions:
            return model.predict_regions(features, sizes, threshold, config.objects_per_input, head_index)

        return _label_regions(model, scorer, predict, config)

    # On CUDA, confidence is applied outside the graph.
    counts = config.max_detections_per_input, config.objects_per_input, config.runner_ups
    graph_key = counts, config.iou_threshold, config.embeddings
    results = []
    for image, (size, outputs) in zip(images, run_network(model, images, detect, scorer, graph_key), strict=True):
        [predictions] = Predictions(*outputs).unbatch(config.confidence)
        results.append(predictions.rescale(size, torch.tensor(image.full_size)))
    return results


def _predict_with_tta(
    model: RFCN, scorer: ClassScorer, images: Sequence[ScaledImage], config: InferenceConfig
) -> list[Predictions]:
    results = []
    for image in images:
        predict = create_tta_predictor(model, scorer, image, config.objects_per_input)
        batch = _label_regions(model, scorer, predict, config)
        [predictions] = batch.to_cpu().unbatch(config.confidence)
        results.append(predictions._replace(boxes=clip_boxes(predictions.boxes, torch.tensor(image.full_size))))
    return results


def _label_regions(
    model: RFCN, scorer: ClassScorer, predict: Callable[[int, float], RoiPredictions], config: InferenceConfig
) -> Predictions:
    head_configs = list(map(config.apply_iou_threshold, model.config.head_configs))
    batch = model.label_regions(
        predict, scorer, config.confidence, config.max_detections_per_input, config.runner_ups, head_configs
    )
    return batch if config.embeddings else batch._replace(embeddings=batch.embeddings[..., :0])


def _create_detections(predictions: Predictions, scorer: ClassScorer, image: DecodedImage) -> Detections:
    def get_names(labels: torch.Tensor) -> np.ndarray:
        names = [scorer.names[label] if label >= 0 else "" for label in labels.flatten().tolist()]
        return np.array(names, dtype=str).reshape(labels.shape)

    return Detections(
        xyxy=predictions.boxes.numpy(),
        confidence=predictions.scores.numpy(),
        class_id=predictions.labels.numpy(),
        class_name=get_names(predictions.labels),
        superclass_id=np.array([scorer.superclasses[label] for label in predictions.labels.tolist()], np.int64),
        objectness=predictions.objectness.numpy(),
        image=image.image,
        source=image.source,
        frame=image.frame,
        time=image.time,
        fps=image.fps,
        runner_up_id=predictions.alternative_labels.numpy(),
        runner_up_name=get_names(predictions.alternative_labels),
        runner_up_confidence=predictions.alternative_scores.numpy(),
        embeddings=predictions.embeddings.numpy() if predictions.embeddings.shape[1] else None,
    )
