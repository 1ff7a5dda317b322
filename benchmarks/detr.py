"""facebook/detr-resnet-50, trained on COCO's 80 classes and 118,000 images. It requires transformers."""

from collections.abc import Sequence

import torch
from PIL import Image
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import normalize

from rfcn3000.data.transforms import convert_to_batch, rescale_image
from rfcn3000.model.boxes import clip_boxes

_MEAN, _STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Detr:
    """``classes`` are COCO's names, in the order of the returned labels."""

    def __init__(self, classes: Sequence[str], precision: torch.dtype = torch.float32) -> None:
        from transformers import DetrForObjectDetection

        self.model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
        self.model.to(memory_format=torch.channels_last)
        self.class_indices, self.precision = [self.model.config.label2id[name] for name in classes], precision

    @torch.no_grad()
    def __call__(self, image: Image.Image, scale_factor: float) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return boxes [100, 4] in the pixels of ``image``, scores [100] and labels [100]."""
        pixels = normalize(convert_to_batch(rescale_image(image, scale_factor)) / 255, _MEAN, _STD)
        with torch.autocast("cpu", torch.bfloat16, enabled=self.precision == torch.bfloat16):
            states = self.model.model(pixels.to(memory_format=torch.channels_last)).last_hidden_state[0].float()
        scores, labels = self.model.class_labels_classifier(states).softmax(1)[:, self.class_indices].max(1)
        size = torch.tensor(image.size)
        boxes = box_convert(self.model.bbox_predictor(states).sigmoid(), "cxcywh", "xyxy") * size.repeat(2)
        return clip_boxes(boxes, size), scores, labels
