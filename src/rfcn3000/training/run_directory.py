"""A run's output directory. docs/reference/formats.md describes its files."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from rfcn3000 import checkpoint
from rfcn3000.checkpoint import PathLike
from rfcn3000.data.selection import ClassSelection
from rfcn3000.data.splits import Splits
from rfcn3000.training.config import FIELD_NAMES, TrainingConfig
from rfcn3000.utils.file_io import remove_temporary_files, write_atomically

_FORMAT_VERSION = 3
_DEFAULT_ROOT = Path("runs")
_FIELD_OF_KEY = FIELD_NAMES | {"largest_zoom": "max_scale_factor", "echoes": "feature_reuse_count"}
_KEY_OF_FIELD = {name: key for key, name in _FIELD_OF_KEY.items()}


@dataclass(frozen=True)
class RunMetadata:
    """The content of run.json: what resuming needs besides the checkpoints."""

    config: TrainingConfig
    classes: ClassSelection | None
    dataset_hash: str
    # Version 1 hashed the boxes before the readers' corrections. Versions 1 and 2 split with hash_images=False.
    hash_version: int = 3


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path, self.model_path = path, path / checkpoint.FILE_NAME
        self.metadata_path, self.history_path = path / "run.json", path / "history.csv"
        self.curves_path, self.samples_path = path / "curves.png", path / "samples.jpg"
        self.checkpoint_directory = path / "checkpoints"
        self.initial_model_directory = self.checkpoint_directory / "start"

    @classmethod
    def resolve(cls, output: PathLike | None, resume: bool) -> Self:
        """With no ``output``, create the next of runs/train, runs/train-2 and so on, or select the last to resume."""
        if output is not None:
            return cls(Path(output).expanduser().absolute())
        matches = (re.fullmatch(r"train(?:-(\d+))?", path.name) for path in _DEFAULT_ROOT.glob("train*"))
        numbers = [int(match[1] or 1) for match in matches if match]
        for number in itertools.count(max(numbers, default=1)):
            path = (_DEFAULT_ROOT / ("train" if number == 1 else f"train-{number}")).absolute()
            with suppress(FileExistsError):
                path.mkdir(parents=True, exist_ok=resume)
                break
        return cls(path)

    @contextmanager
    def acquire_lock(self, resume: bool) -> Iterator[None]:
        """Lock the directory against other runs. Raises FileExistsError if this run would overwrite its files."""
        paths = self.metadata_path, self.model_path, self.history_path, self.curves_path
        existing = [p for p in (*paths, self.samples_path, *self.checkpoint_directory.glob("*.pt")) if p.exists()]
        is_run = self.metadata_path in existing
        if existing and not (resume and is_run):
            hint = "Pass resume=True (--resume) to resume that run, or choose" if is_run else "Choose"
            raise FileExistsError(f"{existing[0]} exists, and is never overwritten. {hint} another output directory.")
        self.checkpoint_directory.mkdir(parents=True, exist_ok=True)
        lock_path = self.checkpoint_directory / "lock"
        try:
            with FileLock(lock_path, blocking=False):
                for directory in (self.path, self.checkpoint_directory, self.initial_model_directory):
                    remove_temporary_files(directory)
                yield
        except Timeout:
            raise FileExistsError(f"Another run is writing to {self.path}.") from None
        except (OSError, ValueError, TypeError):
            if not self.metadata_path.exists():  # The run never started, so it must not count as the last one.
                lock_path.unlink(missing_ok=True)
                with suppress(OSError):
                    self.checkpoint_directory.rmdir()
                    self.path.rmdir()
            raise

    def write_metadata(self, metadata: RunMetadata) -> None:
        config = {_KEY_OF_FIELD.get(name, name): value for name, value in asdict(metadata.config).items()}
        content = {
            "version": _FORMAT_VERSION,
            "plan": config,
            "classes": metadata.classes,
            "data": metadata.dataset_hash,
            "hash_version": metadata.hash_version,
        }
        with write_atomically(self.metadata_path) as temporary_path:
            temporary_path.write_text(json.dumps(content, indent=2, default=list))

    def read_metadata(self) -> RunMetadata | None:
        if not self.metadata_path.exists():
            return None
        try:
            content = json.loads(self.metadata_path.read_bytes())
            if content["version"] > _FORMAT_VERSION:
                raise ValueError(f"it has format version {content['version']}. Upgrade rfcn3000 to resume it")
            fields = {_FIELD_OF_KEY.get(key, key): value for key, value in _migrate_metadata(content)["plan"].items()}
            return RunMetadata(TrainingConfig(**fields), content["classes"], content["data"], content["hash_version"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"Cannot read {self.metadata_path}: {error}.") from error


def hash_dataset(splits: Splits, hash_version: int = RunMetadata.hash_version) -> str:
    """Hash the classes, the file names and the boxes. Moving the dataset does not change the result."""
    digest = hashlib.sha256(json.dumps(splits.train.classes).encode())
    for samples in (splits.train.samples, splits.validation.samples):
        if hash_version == 1:
            samples = samples.uncorrected or samples
        digest.update(json.dumps([Path(path).name for path in samples.paths]).encode())
        for column in (samples.image_indices, samples.boxes, samples.labels, samples.is_crowd):
            digest.update(column.tobytes())
    return digest.hexdigest()[:16]


def _migrate_metadata(content: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of a stored run.json to the current format."""
    if content["version"] < 2:
        content["plan"] |= {"mosaic": 0.0, "copy_paste": 0.0, "scale_jitter": 2**0.35, "early_stopping_epochs": None}
    if content["version"] < 3:
        content["hash_version"] = 1
    return content
