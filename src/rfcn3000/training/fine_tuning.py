"""One call of ``Detector.train``: from a model and a dataset to a trained model in a run directory."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from rfcn3000 import checkpoint, inference
from rfcn3000.checkpoint import PathLike
from rfcn3000.config import ModelConfig
from rfcn3000.data.selection import ClassSelection
from rfcn3000.model.backbone import StateDict
from rfcn3000.model.rfcn import RFCN
from rfcn3000.superclasses.mapping import SuperclassChoice, assign_dataset_superclasses
from rfcn3000.training import distributed, reports
from rfcn3000.training.callbacks import Callback, TrainingEvent
from rfcn3000.training.config import FIELD_NAMES, TrainingConfig, TrainingOverrides, resolve_config
from rfcn3000.training.data_loader import TrainingDataset
from rfcn3000.training.datasets import DataSource, TrainingData
from rfcn3000.training.run_directory import RunDirectory, RunMetadata, hash_dataset
from rfcn3000.training.stages import create_stages
from rfcn3000.training.state import METRIC_TITLES, MetricValues
from rfcn3000.training.trainer import Trainer, ValidationHook
from rfcn3000.training.transfer import initialize_from_pretrained
from rfcn3000.training.validation import Validator
from rfcn3000.utils.terminal import escape_error_messages

_SAMPLE_IMAGE_COUNT = 6


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of ``Detector.train``.

    Attributes:
        folder: The run directory. ``Detector(folder)`` opens its best checkpoint.
        ap: That checkpoint's AP on the validation images, or None if it was not validated.
        ap50: Its AP at an IoU of 0.5.
        history: The rows of history.csv.
    """

    folder: Path
    ap: float | None
    ap50: float | None
    history: list[MetricValues] = field(repr=False)


@escape_error_messages()
def fine_tune(
    source: RFCN,
    backbone_directory: PathLike | None,
    data_source: DataSource,
    validation_source: DataSource | None,
    output: PathLike | None,
    classes: ClassSelection | None,
    superclasses: SuperclassChoice | None,
    resume: bool,
    overrides: TrainingOverrides,
    callbacks: Sequence[Callback],
) -> TrainingResult:
    """Train a copy of ``source``. New and resumed runs both start from the files in the run directory."""
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"callbacks must be a list of functions that take a TrainingEvent, got {callbacks!r}.")
    distributed.init_process_group(source.device)
    run = distributed.run_on_main_process(partial(RunDirectory.resolve, output, resume))
    with run.acquire_lock(resume) if distributed.get_rank() == 0 else nullcontext():
        metadata = distributed.run_on_main_process(run.read_metadata)
        selection = metadata.classes if metadata and classes is None else classes
        data = TrainingData(data_source, validation_source, selection, not metadata or metadata.hash_version >= 3)
        if metadata:
            _validate_resume(run, metadata, data, overrides)
            config = metadata.config
        else:
            create_run = partial(_create_run, run, source, data, classes, superclasses, overrides)
            config = distributed.run_on_main_process(create_run)

        model = checkpoint.load_model(run.initial_model_directory, backbone_directory)
        if metadata:
            _validate_resumed_model(run, model, source, data, superclasses)
        image_hashes = data.record_training_images(model.config.trained_image_hashes or [])
        model.config = replace(model.config, trained_image_hashes=image_hashes)
        if config.train_backbone:
            model.unfreeze_backbone()
            model.backbone.remove_classifier()
        model.to(source.device).set_precision(source.backbone.precision, source.backbone.use_int8)
        validator = Validator(model, data, config)
        distributed.log_message(_format_summary(run, validator, config))

        stages = create_stages(model, TrainingDataset(data, config))
        hook = ValidationHook(validator.evaluate, validator.validation_count, config.early_stopping_epochs)
        callbacks = [partial(_save_progress, run, model), *callbacks]
        for stage in stages:
            trainer = Trainer(
                stage, run.checkpoint_directory, config.seed, hook if stage is stages[-1] else None, callbacks
            )
            if not (was_finished := trainer.is_finished):
                _require_no_added_classes(run)
            state = trainer.train()
            if state.step < stage.step_count or (trainer.should_stop and stage is not stages[-1]):
                distributed.log_message(f"Stopped at step {state.step} of {stage.step_count}.")
                break
        distributed.run_on_main_process(partial(_save_results, run, validator, state.history, was_finished))
    return TrainingResult(run.path, state.best_metrics.get("ap"), state.best_metrics.get("ap50"), state.history)


def _create_run(
    run: RunDirectory,
    source: RFCN,
    data: TrainingData,
    classes: ClassSelection | None,
    superclasses: SuperclassChoice | None,
    overrides: TrainingOverrides,
) -> TrainingConfig:
    config = resolve_config(overrides, source, data)
    may_cluster = superclasses is not None or source.config.superclasses > 1
    with data.open_training_files() if may_cluster else nullcontext(data.splits.train) as dataset:
        assignment = assign_dataset_superclasses(source.config, dataset, superclasses, source.device)
    model = initialize_from_pretrained(source, TrainingDataset(data, config), assignment)
    checkpoint.save_model(model, run.initial_model_directory)
    run.write_metadata(RunMetadata(config, classes, hash_dataset(data.splits)))  # Last, as it marks a resumable run.
    return config


def _validate_resume(
    run: RunDirectory, metadata: RunMetadata, data: TrainingData, overrides: TrainingOverrides
) -> None:
    hint = f"To fine-tune its weights, call Detector({str(run.path)!r}).train() with a different `output`."
    if (actual_hash := hash_dataset(data.splits, metadata.hash_version)) != metadata.dataset_hash:
        raise ValueError(
            f"Cannot resume {run.path}: the images, boxes or classes have changed. "
            f"The dataset hash is {actual_hash}, but run.json has {metadata.dataset_hash}. {hint}"
        )
    for name, value in overrides.get_values().items():
        if value != (expected := getattr(metadata.config, FIELD_NAMES.get(name, name))):
            raise ValueError(f"Cannot resume {run.path}: it started with {name}={expected!r}, not {value!r}. {hint}")


def _validate_resumed_model(
    run: RunDirectory, initial: RFCN, source: RFCN, data: TrainingData, superclasses: SuperclassChoice | None
) -> None:
    """Accept the run's initial model, its own output, or the pretrained weights, which are the default."""
    stored = [checkpoint.PRETRAINED_DIRECTORY, run.initial_model_directory, *filter(Path.exists, [run.model_path])]
    identities = (_identify_model(*checkpoint.read_model_file(path)[:2]) for path in stored)
    if _identify_model(source.config, source.heads.state_dict()) not in identities:
        raise ValueError(f"Cannot resume {run.path}: it started from another model or preset. Use another `output`.")
    if superclasses is not None:
        expected = initial.config.superclass_of
        with data.open_training_files() as dataset:
            actual = assign_dataset_superclasses(initial.config, dataset, superclasses, source.device)
        if max(actual.superclass_of) != max(expected) or (
            actual.origin == "given" and actual.superclass_of != expected
        ):
            raise ValueError(f"Cannot resume {run.path}: it started with other superclasses. Use another `output`.")


def _identify_model(config: ModelConfig, head_weights: StateDict) -> tuple[object, ...]:
    """Return the properties of a model that replacing its classes preserves."""
    neck_hash = checkpoint.hash_weights({k: v.cpu() for k, v in head_weights.items() if k.startswith("locator.neck.")})
    return neck_hash, replace(config.backbone, tuned=False), config.bins, config.grouping == "one each"


def _require_no_added_classes(run: RunDirectory) -> None:
    if not run.model_path.exists():
        return
    stored, initial = (checkpoint.read_model_file(path)[0] for path in (run.model_path, run.initial_model_directory))
    initial_names = initial.all_classes
    if names := [name for own in stored.head_configs for name in own.added if name not in initial_names]:
        raise FileExistsError(
            f"Resuming would replace {run.model_path}, to which {names} was added. Move that file elsewhere first."
        )


def _save_progress(run: RunDirectory, model: RFCN, event: TrainingEvent) -> None:
    """The callback that updates the run directory after each validation."""
    if event.is_best:
        checkpoint.save_model(model, run.path)
    if event.is_best or event.metrics:
        _save_history(run, event.history)
        metrics = "".join(f", {METRIC_TITLES[name]} {value:.3f}" for name, value in event.metrics.items())
        distributed.log_message(f"Step {event.step}{metrics}{': saved' if event.is_best else ''}")


def _save_history(run: RunDirectory, history: list[MetricValues]) -> None:
    if history:
        reports.write_history(history, run.history_path)
        reports.draw_curves(history, run.curves_path)


def _save_results(run: RunDirectory, validator: Validator, history: list[MetricValues], was_finished: bool) -> None:
    model, data, images = validator.model, validator.data, []
    if not (was_finished and run.model_path.exists()):  # Otherwise it may have been modified since the run ended.
        checkpoint.save_model(model, run.path)
    if history and not history[-1].keys() & METRIC_TITLES:  # Otherwise the last validation has saved it.
        _save_history(run, history)
    for sample in (validator.dataset.samples or data.splits.train.samples)[:_SAMPLE_IMAGE_COUNT]:
        with suppress(OSError, ValueError):  # Training has reported it.
            decoded, _ = data.load_sample(sample, model.config.image_size)
            [detections] = inference.predict_batch(model, model.class_scorer, [decoded], inference.InferenceConfig())
            images.append(detections.plot())
            images[-1].thumbnail((1024, 1024))
    if images:
        reports.draw_samples(images, run.samples_path)


def _format_summary(run: RunDirectory, validator: Validator, config: TrainingConfig) -> str:
    model, (train, validation) = validator.model, validator.data.splits
    return (
        f"Training into {run.path}: {len(train.classes):,} classes, K = {model.config.superclasses}, "
        f"{len(train.samples):,} images, {config.epochs} epoch{'s' * (config.epochs > 1)} at {config.image_size} px, "
        f"{'trained' if config.train_backbone else 'frozen'} backbone, on {model.device}. "
        f"Validating on {len(validator.dataset.samples):,} of {len(validation.samples):,} images."
    )
