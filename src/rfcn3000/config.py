"""A model's configuration. The field names are keys of the stored format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class BackboneConfig:
    architecture: str  # The timm model name.
    repository: str  # The Hugging Face repository of the pretrained weights.
    revision: str  # Its commit, which pins the weights that the heads were trained on.
    fingerprint: str  # A hash that identifies those weights in a local directory.
    deformable: bool  # Whether a ResNet's last stage has deformable convolutions.
    tuned: bool  # Whether the backbone was fine-tuned. Its weights are then stored with the heads.


@dataclass(frozen=True)
class ModelConfig:
    backbone: BackboneConfig
    classes: dict[str, str]  # {name: id} for each classifier output. An id is WordNet's, or a custom class id.
    superclass_of: list[int]  # The superclass index, 0 to K - 1, of each classifier output.
    image_size: int  # The maximum long side of the network input.
    neck_widths: list[int]  # The channel count of each neck output.
    neck_dilations: list[list[int]]  # For each pyramid level, the dilation of each block.
    anchor_sizes: list[list[list[float]]]  # For each RPN level, (width, height) pairs.
    bins: int  # P
    proposals: int  # RoIs per image.
    naming_width: int  # Hidden units in the fine-grained branch.
    design: Literal["pyramid", "paper"]  # The architecture of the heads.
    blend: bool  # Whether objectness fuses the RPN's score with the position-sensitive votes.
    nms_iou: float  # The IoU threshold of the final NMS.
    nested_iou: float  # The IoU threshold for a box that lies inside another. 1 disables it.
    largest_zoom: float  # The maximum scale factor by which an image is enlarged towards image_size.
    # The source of superclass_of, which determines how training on other classes rebuilds it.
    grouping: Literal["clustered", "given", "one each"]
    open_vocabulary: bool  # Whether the backbone's other classes can be activated.
    added: list[str]  # The names of the few-shot classes.
    # Content hashes, over all fine-tuning runs. None if it was fine-tuned before format 5, which did not record them.
    trained_image_hashes: list[str] | None = field(default_factory=list)
    # Whether one softmax spans all superclasses, with their votes added to its logits. The papers have one for each.
    joint_softmax: bool = False
    # The heads from before each fine-tuning, oldest first. They are frozen, and still detect their own classes.
    retained: list["ModelConfig"] = field(default_factory=list)

    @property
    def superclasses(self) -> int:
        """K, the number of superclasses."""
        return max(self.superclass_of) + 1

    @property
    def all_classes(self) -> dict[str, str]:
        """{name: id} of the classifier's classes, the few-shot classes, and the user's classes in retained heads."""
        classes = self.classes | {name: get_custom_class_id(name) for name in self.added}
        for config in reversed(self.retained):
            names = config.added if config.open_vocabulary else config.all_classes
            classes |= {name: get_custom_class_id(name) for name in names}
        return classes

    @property
    def head_configs(self) -> list["ModelConfig"]:
        """The configuration of each set of heads. The last is the model's own."""
        return [*self.retained, self]

    @property
    def retains_built_in_classes(self) -> bool:
        """Whether the first retained heads are the pretrained ones."""
        return bool(self.retained) and self.retained[0].open_vocabulary

    def find_head_indices(self, class_ids: Sequence[str]) -> list[int]:
        """Return, for each class, the index in ``head_configs`` of the heads that detect it.

        Those are the latest that have the class. Any other WordNet id belongs to the pretrained heads.
        """
        last_index = len(self.retained)
        index_of = {
            class_id: index
            for index, config in enumerate(self.head_configs)
            for class_id in (*config.classes.values(), *map(get_custom_class_id, config.added))
        }
        wordnet_index = 0 if self.retains_built_in_classes else last_index
        return [index_of.get(key, wordnet_index if key[1:].isdecimal() else last_index) for key in class_ids]


def get_custom_class_id(name: str) -> str:
    """Return the id of a user's class. It is outside WordNet, so their "shark" is no hyponym of their "fish"."""
    return f"own:{name}"
