"""Identification of the model that an index belongs to."""

import hashlib
import json
from pathlib import Path

from rfcn3000.checkpoint import hash_weights
from rfcn3000.model.rfcn import RFCN


def compute_fingerprint(model: RFCN) -> str:
    """Hash what determines boxes and embeddings. That excludes the precision and the active and few-shot classes."""
    backbone, config = model.backbone, model.config
    weights = {
        name: values
        for name, values in model.state_dict().items()
        if "added" not in name.split(".") and (backbone.is_tuned or not name.startswith("backbone."))
    }
    if not backbone.is_tuned:  # Adding the adapter to the pretrained weights rounds differently on each machine.
        weights |= backbone.adapter
    samples = {name: values.flatten()[:16].cpu() for name, values in weights.items()}
    identity = [config.backbone.fingerprint, list(config.classes.values()), config.superclass_of, hash_weights(samples)]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def require_same_model(index_path: Path, stored_fingerprint: str, fingerprint: str) -> None:
    if stored_fingerprint != fingerprint:
        raise ValueError(
            f"{index_path} was built by another model, whose embeddings this one cannot read. Use that model: "
            "ObjectIndex(path, Detector(model)), or --model on the command line. Or index all files again with this "
            "one: build_index(source, path, overwrite=True), or `rfcn3000 index --overwrite`."
        )
