"""Box what the scene datasets leave unlabeled, with OWL-ViT: python -m recipes.shipped.label_scenes DATA NAME...

It writes DATA/NAME/model-labels.npz, which the recipe then reads. Repeating the command skips the finished datasets.
"""

import argparse
import io
import re
import tomllib
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset
from torchvision.ops import box_area, box_convert, nms
from torchvision.transforms.functional import pil_to_tensor
from tqdm import tqdm
from transformers import AutoTokenizer, OwlViTForObjectDetection
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from recipes.shipped.model_labels import FILE_NAME, MIN_SCORE, ModelLabels
from rfcn3000 import inference
from rfcn3000.data.dataset import Samples
from rfcn3000.data.formats.coco import read_coco
from rfcn3000.data.image_io import read_image
from rfcn3000.training.data_loader import create_data_loader
from rfcn3000.utils.file_io import save_bytes
from rfcn3000.vocabulary.table import ANY_OBJECT, get_named_lists

TEACHER = "google/owlvit-base-patch32"
_NMS_IOU = 0.5
_MAX_AREA_FRACTION = 0.6  # The teacher often gives the whole image the name of something in it.


class _ResizedImages(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Yields square uint8 pixels [3, side, side], and the original (width, height). Indices wrap around."""

    def __init__(self, paths: Sequence[str], side: int) -> None:
        self.paths, self.side = paths, side

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = read_image(self.paths[index % len(self.paths)])
        return pil_to_tensor(image.resize((self.side, self.side), Image.Resampling.BICUBIC)), torch.tensor(image.size)


def read_queries() -> dict[str, str]:
    """Return {text: class id} for COCO's classes and those of queries.toml."""
    config, lists = tomllib.loads(Path(__file__).with_name("queries.toml").read_text()), get_named_lists()
    lvis = {name: lists["lvis"][name] for name in config["lvis"].split()}
    lvis |= dict.fromkeys(config["ignored"].split(), ANY_OBJECT)
    texts = {re.sub(r"_\(.*", "", name).replace("_", " "): class_id for name, class_id in lvis.items()}
    return texts | config["queries"] | lists["coco"]


@torch.inference_mode()
def embed_queries(teacher: OwlViTForObjectDetection, texts: Sequence[str]) -> torch.Tensor:
    tokens = AutoTokenizer.from_pretrained(TEACHER)(
        [f"a photo of a {text}." for text in texts], padding=True, return_tensors="pt"
    )
    return teacher.owlvit.text_projection(teacher.owlvit.text_model(**tokens.to(teacher.device)).pooler_output)


def quantize_encoder(teacher: OwlViTForObjectDetection) -> None:
    """Nearly double the speed on a CPU with int8 weights. Each MLP's second layer stays float32, for its outliers."""
    encoder = teacher.owlvit.vision_model.encoder
    names = [name for name, layer in encoder.named_modules() if isinstance(layer, nn.Linear) and "fc2" not in name]
    with warnings.catch_warnings(action="ignore"):  # torch.ao is deprecated in favor of a separate package.
        configs = dict.fromkeys(names, torch.ao.quantization.per_channel_dynamic_qconfig)
        torch.ao.quantization.quantize_dynamic(encoder, configs, inplace=True)


def select_varied_images(samples: Samples, count: int | None, preferred_labels: Sequence[int] = ()) -> list[str]:
    """Return ``count`` paths. Each class in turn contributes its next image, by descending number of classes.

    With ``preferred_labels``, only those classes take turns, and the images without any of them come last.
    """
    image_indices, labels = np.unique(np.stack([samples.image_indices, samples.labels]), axis=1)
    class_counts, ranks = np.bincount(image_indices, minlength=len(samples)), np.full(len(samples), len(samples))
    for label in preferred_labels or np.unique(labels):
        members = image_indices[labels == label]
        members = members[(-class_counts[members]).argsort(kind="stable")]
        ranks[members] = np.minimum(ranks[members], np.arange(len(members)))
    order = ranks.argsort(kind="stable")
    return [samples.paths[index] for index in order[:count]]


@torch.inference_mode()
def detect_queries(
    teacher: OwlViTForObjectDetection, query_embeddings: torch.Tensor, paths: Sequence[str], image_size: int
) -> list[np.ndarray]:
    """Return the image indices [N], boxes [N, 4], query indices [N] and scores [N] of the teacher's detections."""
    device, rows = teacher.device, []
    batch_size = 1 if device.type == "cpu" else 64
    mean, std = 255 * torch.tensor([OPENAI_CLIP_MEAN, OPENAI_CLIP_STD], device=device)[..., None, None]
    steps = range(-(-len(paths) // batch_size))
    loader = create_data_loader(
        _ResizedImages(paths, image_size), steps, batch_size, device, torch.utils.data.default_collate
    )
    for pixels, sizes in tqdm(loader, total=len(steps)):
        with torch.autocast(device.type, torch.float16, enabled=device.type == "cuda"):
            feature_map, _ = teacher.image_embedder((pixels.to(device) - mean) / std, interpolate_pos_encoding=True)
        features = feature_map.flatten(1, 2).float()
        boxes = teacher.box_predictor(features, feature_map, interpolate_pos_encoding=True)
        boxes = box_convert(boxes, "cxcywh", "xyxy").clamp(0, 1)
        scores, queries = teacher.class_predictor(features, query_embeddings)[0].sigmoid().max(2)
        is_candidate = (scores >= MIN_SCORE) & (box_area(boxes.flatten(0, 1)).view_as(scores) <= _MAX_AREA_FRACTION)
        for size, mask, *columns in zip(sizes, *(x.cpu() for x in (is_candidate, boxes, queries, scores)), strict=True):
            image_boxes, image_queries, image_scores = (column[mask] for column in columns)
            kept = nms(image_boxes, image_scores, _NMS_IOU)
            image_indices = torch.full_like(kept, len(rows))
            rows.append((image_indices, image_boxes[kept] * size.tile(2), image_queries[kept], image_scores[kept]))
    return [torch.cat(column).numpy() for column in zip(*rows[: len(paths)], strict=True)]


def label_dataset(
    teacher: OwlViTForObjectDetection,
    query_embeddings: torch.Tensor,
    directory: Path,
    count: int | None,
    image_size: int,
    preferred_classes: Sequence[str] = (),
) -> None:
    """Write the model labels of ``count`` images of the dataset in ``directory``, or of all."""
    dataset = read_coco(directory / "train.json")
    preferred_labels = [label for label, name in enumerate(dataset.classes) if name in preferred_classes]
    paths = select_varied_images(dataset.samples, count, preferred_labels)
    file_names, class_ids = np.array([Path(path).name for path in paths]), np.array([*read_queries().values()])
    labels = ModelLabels(file_names, class_ids, *detect_queries(teacher, query_embeddings, paths, image_size))
    np.savez_compressed(content := io.BytesIO(), **labels._asdict())
    save_bytes(directory / FILE_NAME, content.getvalue(), overwrite=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory of the datasets")
    parser.add_argument("names", nargs="+", metavar="NAME", help="a dataset of sources.toml")
    parser.add_argument("--count", type=int, help="label only this many images of each, from all of its classes")
    parser.add_argument("--prefer", nargs="+", default=[], metavar="CLASS", help="take --count from these classes")
    parser.add_argument("--image-size", type=int, default=768, help="the side of the teacher's input, a multiple of 32")
    parser.add_argument("--device", help="a torch device")
    arguments = parser.parse_args(argv)
    teacher = OwlViTForObjectDetection.from_pretrained(TEACHER).to(inference.select_device(arguments.device))
    query_embeddings = embed_queries(teacher, list(read_queries()))
    if teacher.device.type == "cpu":
        quantize_encoder(teacher)
    for directory in (arguments.data / name for name in arguments.names):
        if not (directory / FILE_NAME).exists():
            label_dataset(teacher, query_embeddings, directory, arguments.count, arguments.image_size, arguments.prefer)


if __name__ == "__main__":
    main()
