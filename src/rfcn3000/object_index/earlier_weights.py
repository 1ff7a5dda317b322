"""Indexes of an earlier release's pretrained weights, which the package keeps in weights/VERSION."""

from functools import lru_cache
from pathlib import Path

from rfcn3000 import checkpoint
from rfcn3000.model.class_scorer import ClassScorer
from rfcn3000.model.rfcn import RFCN
from rfcn3000.object_index.fingerprint import compute_fingerprint, require_same_model
from rfcn3000.utils.terminal import emit_warning


def select_index_model(model: RFCN, index_path: Path, stored_fingerprint: str) -> RFCN:
    """Return ``model``, or if it is the pretrained one and an earlier one built the index, that one.

    The earlier model gets the active and few-shot classes of ``model``. Raises ValueError if neither built it.
    """
    fingerprint = compute_fingerprint(model)
    if fingerprint == stored_fingerprint:
        return model
    model = _find_earlier_model(model, model.class_scorer, fingerprint, index_path, stored_fingerprint)
    require_same_model(index_path, stored_fingerprint, compute_fingerprint(model))
    return model


@lru_cache(maxsize=1)
def _find_earlier_model(
    model: RFCN, scorer: ClassScorer, fingerprint: str, index_path: Path, stored_fingerprint: str
) -> RFCN:
    current = _replace_heads(model, scorer, checkpoint.PRETRAINED_DIRECTORY)
    if current is None or compute_fingerprint(current) != fingerprint:
        return model
    for directory in checkpoint.PRETRAINED_DIRECTORY.glob("*/"):
        earlier = _replace_heads(model, scorer, directory)
        if earlier is not None and compute_fingerprint(earlier) == stored_fingerprint:
            emit_warning(
                f"{index_path} was built by the pretrained weights of version {directory.name}, and keeps using them. "
                "To use the current ones, index all files again with overwrite=True (--overwrite on the command line)."
            )
            return earlier
    return model


def _replace_heads(model: RFCN, scorer: ClassScorer, directory: Path) -> RFCN | None:
    """Return a model with the heads in ``directory`` and the same backbone, or None if their shapes differ."""
    _, tensors, _ = checkpoint.read_model_file(directory)
    state = model.heads.state_dict()
    replaced = {name: tensors.get(name) for name in state if not name.startswith("added.")}
    if any(values is None or values.shape != state[name].shape for name, values in replaced.items()):
        return None
    other = RFCN(model.config, model.backbone, scorer.entries)
    other.heads.load_state_dict(state | replaced)
    return other
