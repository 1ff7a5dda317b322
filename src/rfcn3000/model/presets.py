"""The papers' detectors."""

from collections import Counter
from collections.abc import Iterable, Sequence

from rfcn3000.config import BackboneConfig, ModelConfig, get_custom_class_id
from rfcn3000.vocabulary.table import get_named_lists

# Long sides: R-FCN-3000 uses 375 x 500 pixels, and R-FCN 600 x 800 for a 4:3 image.
_IMAGE_SIZES = {"rfcn3000": 500, "rfcn": 800}
_ANCHOR_SIZES = [[side / ratio**0.5, side * ratio**0.5] for side in (64, 128, 256) for ratio in (0.5, 1, 2)]


def validate_preset(name: str, has_superclasses: bool, bins: int) -> None:
    """Raise ValueError if no preset can be built from these arguments."""
    if name not in _IMAGE_SIZES:
        raise ValueError(f"name must be one of the presets 'rfcn3000' and 'rfcn', got {name!r}.")
    if name == "rfcn" and has_superclasses:
        raise ValueError("In R-FCN each class is its own superclass. To pass superclasses, use 'rfcn3000'.")
    if not isinstance(bins, int) or bins < 1:
        raise ValueError(f"bins must be an integer of at least 1, got {bins!r}.")


def parse_class_names(classes: Iterable[str]) -> list[str]:
    """Validate a user's class names, and return them as a list. The title of a named list expands to its names."""
    names = list(get_named_lists().get(classes, [classes]) if isinstance(classes, str) else classes)
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f"classes must be a list of names, got {names[:10]}.")
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"classes contains {duplicates[0]!r} twice.")
    return names


def create_preset_config(name: str, backbone: BackboneConfig, classes: Sequence[str], bins: int) -> ModelConfig:
    """Return the configuration of R-FCN-3000 with K = 1, or of R-FCN, which is the same with K = C."""
    is_rfcn = name == "rfcn"
    return ModelConfig(
        backbone=backbone,
        classes={class_name: get_custom_class_id(class_name) for class_name in classes},
        superclass_of=list(range(len(classes))) if is_rfcn else [0] * len(classes),
        image_size=_IMAGE_SIZES[name],
        neck_widths=[1024, 512],
        neck_dilations=[],
        anchor_sizes=[_ANCHOR_SIZES],
        bins=bins,
        proposals=300,
        naming_width=0,
        design="paper",
        blend=False,
        nms_iou=0.3,
        nested_iou=1,
        largest_zoom=4,
        grouping="one each" if is_rfcn else "clustered",
        open_vocabulary=False,
        added=[],
    )
