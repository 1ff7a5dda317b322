"""Reading and writing of model files and pretrained backbones. docs/reference/formats.md describes the format."""

import hashlib
import json
import os
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from rfcn3000.config import BackboneConfig, ModelConfig
from rfcn3000.model.backbone import Backbone, StateDict, build_backbone
from rfcn3000.model.rfcn import RFCN
from rfcn3000.utils.file_io import DISK_FULL_ERRNOS, save_bytes
from rfcn3000.vocabulary.lookup import ClassEntry

FILE_NAME = "rfcn3000.safetensors"
FORMAT_VERSION = 5
PRETRAINED_DIRECTORY = Path(__file__).with_name("weights")
_BACKBONE_FILE_NAME = "model.safetensors"
_BACKBONE_PREFIX, _ADAPTER_PREFIX, _RETAINED_PREFIX = "backbone.", "adapter.", "retained."
_SCALE_SUFFIX = ".steps"  # Names the per-row scale of an int8 matrix.
_CORRUPT_FILE_HINT = "Copy, download or save it again."
_MODEL_PATH_HINT = "Pass a directory that Detector.save wrote"
PathLike = str | os.PathLike[str]


def save_model(model: RFCN, directory: PathLike, overwrite: bool = True) -> None:
    """Write the weights, the configuration and the active classes as one file, atomically."""
    config, tensors = _get_stored_state(model)
    entries = model.class_scorer.entries
    active_classes = None if entries == model.default_classes else entries
    metadata = {"version": FORMAT_VERSION, "config": asdict(config), "listed": active_classes}
    compressed = {key: part for name, values in tensors.items() for key, part in _compress_losslessly(name, values)}
    content = save(compressed, {"rfcn3000": json.dumps(metadata)})
    save_bytes(Path(directory).expanduser() / FILE_NAME, content, overwrite)


def get_model_path(source: PathLike) -> Path:
    """Return the real path of the model file that a directory or a file name stands for."""
    path = Path(source).expanduser()
    return (path if path.is_file() else path / FILE_NAME).resolve()


def load_model(source: PathLike, backbone_directory: PathLike | None = None) -> RFCN:
    """Load a model, on the CPU and in float32, from a directory, its file or "hf-hub:user/name"."""
    config, tensors, active_classes = read_model_file(source)
    try:
        return build_model(config, tensors, backbone_directory, active_classes)
    except (RuntimeError, LookupError, TypeError) as error:
        raise ValueError(f"{source} is corrupt: its weights do not match its config. {_CORRUPT_FILE_HINT}") from error


def copy_as_float32(model: RFCN, backbone_directory: PathLike | None) -> RFCN:
    """Return a copy of the model on the CPU that runs in float32."""
    return build_model(*_get_stored_state(model), backbone_directory, model.class_scorer.entries)


def build_model(
    config: ModelConfig,
    tensors: StateDict,
    backbone_directory: PathLike | None,
    active_classes: Sequence[ClassEntry] | None = None,
) -> RFCN:
    """Build a model from the contents of a model file."""
    tensors = dict(tensors)
    if config.backbone.tuned:
        backbone = build_backbone(config.backbone, _pop_prefixed(tensors, _BACKBONE_PREFIX), {})
    else:
        backbone = load_backbone(config.backbone, backbone_directory, _pop_prefixed(tensors, _ADAPTER_PREFIX))
    model = RFCN(config, backbone, active_classes)
    model.retained_heads.load_state_dict(_pop_prefixed(tensors, _RETAINED_PREFIX))
    model.heads.load_state_dict(tensors)
    return model


def read_model_file(source: PathLike) -> tuple[ModelConfig, StateDict, list[ClassEntry] | None]:
    """Return a model file's configuration, its dequantized tensors, and its active classes if they were set."""
    path = _resolve_model_path(source)
    tensors, file_metadata = _read_safetensors(path)
    if "rfcn3000" not in file_metadata:
        raise ValueError(f"{path} is not an rfcn3000 model. {_MODEL_PATH_HINT}.")
    try:
        metadata = json.loads(file_metadata["rfcn3000"])
        if metadata["version"] > FORMAT_VERSION:
            raise ValueError(f"{path} has format version {metadata['version']}. Upgrade rfcn3000 to open it.")
        config = _parse_config(_migrate_config(metadata["config"], metadata["version"]))
        for name in [name for name, tensor in tensors.items() if tensor.dtype == torch.int8]:
            tensors[name] = tensors[name] * tensors.pop(name + _SCALE_SUFFIX)
        if config.added and metadata["version"] < 5:
            tensors["added.margin_thresholds"] = torch.full((len(config.added),), -torch.inf)
        active_classes = metadata["listed"] and [ClassEntry(*entry) for entry in metadata["listed"]]
        is_known = timm.is_model(config.backbone.architecture) and ":" not in config.backbone.architecture
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path} is corrupt: its metadata is invalid ({error!r}). {_CORRUPT_FILE_HINT}") from error
    if not is_known:  # timm would download a name such as "hf-hub:..." from the location that it gives.
        raise ValueError(f"{path} needs the backbone {config.backbone.architecture!r}, which timm lacks. Upgrade timm.")
    return config, tensors, active_classes


def load_backbone(
    config: BackboneConfig, directory: PathLike | None = None, adapter: StateDict | None = None
) -> Backbone:
    """Load a pretrained backbone from ``directory``, or else from Hugging Face or its cache."""
    path, hint = _resolve_backbone_path(config.repository, config.revision, directory)
    weights, _ = _read_safetensors(path)
    if hash_weights(weights) != config.fingerprint:
        raise ValueError(f"{path} is not the backbone that this model was trained on. {hint}")
    return build_backbone(config, weights, adapter or {})


def pin_resnet(name: str, deformable: bool, directory: PathLike | None) -> BackboneConfig:
    """Return the configuration of timm's current weights for this ResNet, or of the weights in ``directory``."""
    if not (timm.is_model(name) and timm.models.is_model_in_modules(name, ["resnet"])):
        raise ValueError(f"resnet must be one of timm's ResNets, such as 'resnet50' or 'resnet101', got {name!r}.")
    try:
        pretrained = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise ValueError(str(error)) from error
    if pretrained is None or not pretrained.hf_hub_id:
        raise ValueError(f"timm has no pretrained weights for {name!r}.")
    path, _ = _resolve_backbone_path(pretrained.hf_hub_id, "main", directory)
    revision = path.parent.name if directory is None else "main"  # The cache names its directories by commit.
    architecture, fingerprint = f"{pretrained.architecture}.{pretrained.tag}", hash_weights(_read_safetensors(path)[0])
    return BackboneConfig(architecture, pretrained.hf_hub_id, revision, fingerprint, deformable, tuned=False)


def hash_weights(weights: StateDict) -> str:
    """Hash the first values of every tensor, which identifies a model without reading all of it."""
    samples = torch.cat([weights[name].flatten()[:16].float() for name in sorted(weights)])
    return hashlib.sha256(samples.numpy().tobytes()).hexdigest()[:16]


def quantize_int8(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return int8 values [R, C] and a scale [R, 1] whose product approximates a matrix [R, C]."""
    scale = (matrix.abs().amax(1, keepdim=True) / 127).bfloat16().float()
    return (matrix / scale).nan_to_num().round().clamp(-127, 127).to(torch.int8), scale


def _migrate_config(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Convert a stored configuration to the current format. Version 3 only added kinds of tensor."""
    if version < 2:
        fields = fields | {
            "backbone": fields["backbone"] | {"deformable": False, "tuned": False},
            "design": "pyramid",
            "blend": True,
            "nms_iou": 0.55,
            "largest_zoom": 1,
            "grouping": "clustered",
            "open_vocabulary": True,
            "added": [],
        }
    if version < 4:
        fields = fields | {"nested_iou": 0.4 if fields["open_vocabulary"] else 1}
    if version < 5:
        image_hashes: list[str] | None = [] if fields["open_vocabulary"] else None
        fields = fields | {"trained_image_hashes": image_hashes, "joint_softmax": False, "retained": []}
    return fields


def _parse_config(fields: dict[str, Any]) -> ModelConfig:
    retained = list(map(_parse_config, fields.get("retained", [])))
    fields = fields | {"backbone": BackboneConfig(**fields["backbone"]), "retained": retained}
    return ModelConfig(**fields)


def _get_stored_state(model: RFCN) -> tuple[ModelConfig, StateDict]:
    backbone, config = model.backbone, model.config
    config = replace(config, backbone=replace(config.backbone, tuned=backbone.is_tuned))
    if backbone.is_tuned:
        tensors = backbone.model.state_dict(prefix=_BACKBONE_PREFIX)
    else:
        tensors = {_ADAPTER_PREFIX + name: values for name, values in backbone.adapter.items()}
    tensors |= model.retained_heads.state_dict(prefix=_RETAINED_PREFIX)
    return config, {name: values.cpu().contiguous() for name, values in (model.heads.state_dict() | tensors).items()}


def _compress_losslessly(name: str, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """Return the named tensors that store ``tensor`` exactly: int8 with a scale, float16, or the tensor itself."""
    if tensor.ndim == 2:
        values, scale = quantize_int8(tensor)
        if torch.equal(values * scale, tensor):
            return [(name, values), (name + _SCALE_SUFFIX, scale)]
    is_float16 = tensor.is_floating_point() and torch.equal(tensor.half().float(), tensor)
    return [(name, tensor.half() if is_float16 else tensor)]


def _pop_prefixed(tensors: StateDict, prefix: str) -> StateDict:
    return {name.removeprefix(prefix): tensors.pop(name).float() for name in [*tensors] if name.startswith(prefix)}


def _resolve_backbone_path(repository: str, revision: str, directory: PathLike | None) -> tuple[Path, str]:
    """Return the path of the weights, and a hint on downloading them for offline use."""
    hint = (
        f"On a connected machine, run `hf download {repository} {_BACKBONE_FILE_NAME} --revision {revision} "
        "--local-dir DIRECTORY`, then pass backbone=DIRECTORY (--backbone on the command line)."
    )
    if directory is None:
        return _download_file(repository, _BACKBONE_FILE_NAME, revision, hint), hint
    return _resolve_file(directory, _BACKBONE_FILE_NAME, hint), hint


def _resolve_model_path(source: PathLike) -> Path:
    if isinstance(source, str) and source.startswith("hf-hub:"):
        repository, _, revision = source.removeprefix("hf-hub:").partition("@")
        return _download_file(repository, FILE_NAME, revision or None, "Check the name and the connection.")
    return _resolve_file(source, FILE_NAME, f'{_MODEL_PATH_HINT}, or "hf-hub:user/name".')


def _resolve_file(file_or_directory: PathLike, file_name: str, hint: str) -> Path:
    path = Path(file_or_directory).expanduser()
    path = path / file_name if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist. {hint}")
    return path


def _download_file(repository: str, file_name: str, revision: str | None, hint: str) -> Path:
    try:
        return Path(hf_hub_download(repository, file_name, revision=revision))
    except Exception as error:  # The hub client's network errors share no base class.
        if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
            hint = "The disk is full: free some space, or set HF_HOME to a directory on another disk."
        raise OSError(f"Cannot download {repository} from Hugging Face ({type(error).__name__}). {hint}") from error


def _read_safetensors(path: Path) -> tuple[StateDict, dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        if zipfile.is_zipfile(path):
            raise ValueError(
                f"{path} is not a safetensors file but an archive, such as another library's pickled checkpoint. "
                f"Those can run code, so they are never opened. {_MODEL_PATH_HINT}."
            ) from error
        raise ValueError(f"{path} is corrupt or not a safetensors file ({error}). {_CORRUPT_FILE_HINT}") from error
