"""The augmented training samples, each of which depends only on its index."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import Dataset

from recipes.shipped.sources import Corpus, Source
from recipes.shipped.textures import generate_texture
from rfcn3000.data.image_io import decode_image
from rfcn3000.model.targets import Targets
from rfcn3000.training import augmentation
from rfcn3000.training.augmentation import AugmentedSample, sample_log_uniform
from rfcn3000.training.data_loader import collate_samples

OBJECT_CENTRIC_PERIOD = 8  # Every sample whose index is a multiple of this is one object-centric image.
_TEXTURE_PROBABILITY, _MOSAIC_PROBABILITY, _PASTE_PROBABILITY = 0.012, 0.5, 0.45
_MASKED_SIDE_RANGE, _UNMASKED_SIDE_RANGE = (32, 200), (110, 260)  # Of a pasted object or image, at 512 px.
_REFERENCE_SIZE = 512
_COLOR_JITTER = 0.25


class SourceBatch(NamedTuple):
    images: torch.Tensor  # uint8 [B, 3, image_size, image_size]
    targets: Targets
    source_indices: torch.Tensor  # [B]

    def to(self, device: torch.device) -> "SourceBatch":
        images, indices = (values.to(device, non_blocking=True) for values in (self.images, self.source_indices))
        return SourceBatch(images, self.targets.to(device), indices)


class CorpusDataset(Dataset[tuple[AugmentedSample, int]]):
    """Yields a sample of at most ``image_size`` pixels a side, and the index of its source."""

    def __init__(self, corpus: Corpus, image_size: int) -> None:
        self.sources, self.image_size = corpus.sources, image_size
        self.object_sources = [source for source in corpus.sources if source.config.object_centric]

    def __getitem__(self, index: int) -> tuple[AugmentedSample, int]:
        rng, size = random.Random(index), (self.image_size, self.image_size)
        is_object_centric = index % OBJECT_CENTRIC_PERIOD == 0
        source = _sample_source(self.object_sources if is_object_centric else self.sources, rng)
        if not is_object_centric and rng.random() < _TEXTURE_PROBABILITY:
            sample = augmentation.create_background_sample(generate_texture(rng.getrandbits(32), self.image_size))
        elif not is_object_centric and rng.random() < _MOSAIC_PROBABILITY:
            tiles = [_load_sample(source, rng) for _ in range(4)]
            scale_factors = [self._sample_scale_factor(tile, source.config.long_side, rng) for tile in tiles]
            sample = augmentation.create_mosaic(tiles, [0.8 * factor for factor in scale_factors], size, rng)
        else:
            sample = _load_sample(source, rng)
            scale_factor = self._sample_scale_factor(sample, source.config.long_side, rng)
            sample = augmentation.apply_random_crop(sample, scale_factor, size, None, rng)
            if not source.config.object_centric and rng.random() < _PASTE_PROBABILITY:
                for _ in range(rng.randint(1, 2)):
                    sample = augmentation.paste_sample(sample, self._create_patch(rng), rng)
        source_index = [other.name for other in self.sources].index(source.name)
        return augmentation.apply_color_jitter(sample, _COLOR_JITTER, rng), source_index

    def collate(self, items: Sequence[tuple[AugmentedSample, int]]) -> SourceBatch:
        """Pad every batch to one shape, so that compiled kernels and cuDNN plans are reused."""
        samples, source_indices = zip(*items, strict=True)
        images, targets = collate_samples(samples)
        padding = 0, self.image_size - images.shape[3], 0, self.image_size - images.shape[2]
        return SourceBatch(F.pad(images, padding) if any(padding) else images, targets, torch.tensor(source_indices))

    def _create_patch(self, rng: random.Random) -> AugmentedSample:
        """Return a masked object, or a whole object-centric image if it has no mask."""
        sample = _load_sample(rng.choice(self.object_sources), rng, with_mask=True)
        if sample.image.mode == "RGBA" and len(sample.targets.boxes):
            object_side = float((sample.targets.boxes[0, 2:] - sample.targets.boxes[0, :2]).max())
            side = sample_log_uniform(*_MASKED_SIDE_RANGE, rng) * self.image_size / _REFERENCE_SIZE
            patch = augmentation.crop_object(sample, 0, side / object_side)
            return patch._replace(
                targets=patch.targets._replace(ignore_weights=torch.ones_like(patch.targets.ignore_weights))
            )
        scale_factor = self._sample_scale_factor(sample, _UNMASKED_SIDE_RANGE, rng)
        return augmentation.apply_random_crop(sample, scale_factor, self.image_size, None, rng)

    def _sample_scale_factor(self, sample: AugmentedSample, long_side: Sequence[int], rng: random.Random) -> float:
        return sample_log_uniform(*long_side, rng) * self.image_size / _REFERENCE_SIZE / max(sample.image.size)


def _sample_source(sources: Sequence[Source], rng: random.Random) -> Source:
    return rng.choices(sources, [source.config.probability for source in sources])[0]


def _load_sample(source: Source, rng: random.Random, with_mask: bool = False) -> AugmentedSample:
    """Load a random image, flipped at random. One ignore box gives all of it the source's background weight."""
    annotations = rng.choice(source.samples)
    image, targets = augmentation.create_sample(decode_image(annotations.path), annotations)
    targets = targets._replace(
        ignore_boxes=torch.cat([targets.ignore_boxes, torch.tensor([[0.0, 0, *image.size]])]),
        ignore_weights=F.pad(targets.ignore_weights, (0, 1), value=source.config.background_weight),
    )
    mask_path = annotations.path.parent.with_name("masks") / f"{annotations.path.stem}.png"
    if with_mask and mask_path.exists():
        with Image.open(mask_path) as mask:
            image.putalpha(mask.convert("L").resize(image.size))
    sample = AugmentedSample(image, targets)
    return augmentation.flip_sample(sample) if rng.random() < 0.5 else sample
