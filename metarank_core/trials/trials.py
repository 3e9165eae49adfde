"""The models that one job has tried. The best so far is in the output folder, and only the last best is tested."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress
from pathlib import Path

import numpy as np

from metarank_core.datasets import SPLITS, Picture
from metarank_core.features.device import device_name
from metarank_core.features.extractor import Extractor
from metarank_core.finetune.data import TrainingData
from metarank_core.finetune.evaluation import Evaluation
from metarank_core.finetune.pictures import labels_of
from metarank_core.metrics.arrays import Floats
from metarank_core.metrics.classifier import Array
from metarank_core.metrics.objectives import guessing_value, interval
from metarank_core.model.folder import replace_model
from metarank_core.model.predictor import Predictor, Tested
from metarank_core.model.record import ModelRecord
from metarank_core.model.results import Judgement
from metarank_core.model.splits import SplitRow, outline_text, write_splits
from metarank_core.progress import Progress
from metarank_core.results import SkippedFile
from metarank_core.settings import Settings
from metarank_core.spreadsheets import write_csv
from metarank_core.trials.card import write_result
from metarank_core.trials.failures import model_at_fault
from metarank_core.trials.frozen import MIN_ROWS, Extraction, FrozenModel, Rows, views_in
from metarank_core.trials.reading import FIRST_OF_A_CLASS, ShrunkCopies, every_class_first, interleaved, stratified
from metarank_core.trials.result import TrainResult, Trial
from metarank_core.version import __version__
from metarank_core.zoo.spec import ModelSpec


@dataclass(frozen=True)
class Candidate:
    spec: ModelSpec
    trial: Trial
    # On the first of the `validated` images. None if there are none.
    validation: Evaluation | None
    validated: Sequence[Picture]
    frozen: FrozenModel | None = None

    def paired_with(self, other: Candidate) -> tuple[Evaluation, Evaluation] | None:
        """Both evaluations, on the validation images that both models saw. None if there are none."""
        if not (self.validation and other.validation):
            return None
        theirs = {picture: row for row, picture in enumerate(other.validated[: len(other.validation)])}
        ours = [row for row, picture in enumerate(self.validated[: len(self.validation)]) if picture in theirs]
        if not ours:
            return None
        return self.validation[np.array(ours)], other.validation[
            np.array([theirs[self.validated[row]] for row in ours])
        ]


@dataclass
class Trials:
    data: TrainingData
    output: Path
    copies: ShrunkCopies
    settings: Settings
    progress: Progress
    tried: list[Trial] = field(default_factory=list)
    best: Candidate | None = None
    # The test images that the saved model has learnt since it was tested.
    _refitted: int = 0

    @cached_property
    def pictures(self) -> list[Picture]:
        """Those that a model may learn from, in the order in which they are used."""
        splits = self.data.splits
        return every_class_first(interleaved(stratified(splits.train), stratified(splits.validation)))

    @cached_property
    def held_out(self) -> Array:
        """Whether each of `pictures` is for validation."""
        validation = set(self.data.splits.validation)
        return np.array([picture in validation for picture in self.pictures])

    @cached_property
    def sizes(self) -> Floats:
        return np.bincount(labels_of(self.pictures, self.data.splits.classes)).astype(float)

    def extraction(self, spec: ModelSpec, pictures: Sequence[Picture] | None = None) -> Extraction:
        extractor = Extractor(spec, self.settings.precision, self.settings.device)
        if pictures:
            return Extraction(extractor, self.data.dataset, pictures, self.copies.side)
        least = max(MIN_ROWS, FIRST_OF_A_CLASS * len(self.data.splits.classes))
        return Extraction(extractor, self.data.dataset, self.pictures, self.copies.side, least)

    def rows(self, extraction: Extraction) -> Rows:
        pictures, splits = extraction.pictures[: extraction.count], self.data.splits
        labels, groups = labels_of(pictures, splits.classes), np.array([splits.groups[each] for each in pictures])
        return Rows(views_in(extraction.outputs), labels, groups, self.sizes, self.settings.objective)

    def freeze(self, extraction: Extraction, count: int, deadline: float) -> Candidate:
        """The frozen model on that many pictures, or on those that there is time for."""
        began, spec = time.monotonic(), extraction.spec
        stage = f"Running {spec.name} at {spec.preprocessing.size} pixels"
        extraction.extend(count, deadline, partial(self.progress, stage))
        frozen = FrozenModel.fit(spec, self.rows(extraction))
        validation = frozen.validate(self.held_out[: extraction.count])
        trial = Trial(
            model=spec.name,
            kind="frozen",
            size=spec.preprocessing.size,
            validation=self.figure(validation),
            pictures=extraction.count,
            seconds=round(time.monotonic() - began, 1),
            recipe={"classifier": "kernel ridge regression", "views": frozen.classifier.views},
            note=f"{self.figure(frozen.out_of_fold):.1f}% out of fold.",
        )
        validated = list(compress(self.pictures, self.held_out))
        return Candidate(spec, trial, validation, validated, frozen)

    def figure(self, found: Evaluation | None) -> float | None:
        return None if found is None or found.diverged else round(found.value(self.settings.objective), 2)

    def keep(self, candidate: Candidate, save: Callable[[Path, Sequence[str]], None]) -> None:
        """Make it the model in the folder."""
        spec, splits = candidate.spec, self.data.splits
        record = ModelRecord(
            model=spec.name,
            source=spec.source,
            licence=spec.licence,
            kind=candidate.trial.kind,
            classes=list(splits.classes),
            preprocessing=spec.preprocessing,
            decoding_side=self.copies.side,
            scale=self.data.dataset.scale,
            objective=self.settings.objective,
            recipe=candidate.trial.recipe,
            version=__version__,
        )

        def write(staging: Path) -> None:
            save(staging, splits.classes)
            write_splits(staging, (row._replace(split="train") if self._refitted else row for row in self._split_rows))

        with model_at_fault():
            replace_model(self.output, record, write)
        self.best = candidate

    def saved_model(self) -> Predictor:
        assert self.best
        settings = self.settings
        return Predictor(self.output, self.best.spec.module, settings.device, settings.precision)

    def test(self, pictures: Sequence[Picture], deadline: float) -> Tested:
        """The model as a user will load it."""
        return self.saved_model().judge(self.data.dataset, pictures, deadline, self.progress)

    def test_and_refit(self) -> Tested:
        """Test the best model, which is frozen, and then fit its classifier to the test images too."""
        assert self.best and self.best.frozen
        frozen, test = self.best.frozen, self.data.splits.test
        extraction = self.extraction(frozen.spec, test)
        extraction.extend(len(test), math.inf, partial(self.progress, "Testing"))
        rows, head = self.rows(extraction), frozen.head()
        evaluation = Evaluation.of(frozen.classifier.logits(rows.views), rows.labels)
        linear_head = Evaluation.of(rows.views[0] @ head.weight.T + head.bias, rows.labels)
        self._refitted = len(test)
        self.keep(self.best, FrozenModel.fit(frozen.spec, frozen.rows + rows, frozen.classifier.views).save)
        return Tested(test, evaluation, linear_head=linear_head)

    def conclude(self, tested: Tested, seconds: float, caveats: list[str], notes: list[str]) -> TrainResult:
        """Write the best model's evaluation into its folder. Unlike `notes`, `caveats` name no file."""
        assert self.best
        judged, found = tested.pictures, tested.evaluation
        linear_head = tested.linear_head if self.best.frozen else None
        splits, dataset, objective = self.data.splits, self.data.dataset, self.settings.objective
        classes, value = splits.classes, found.value(objective)
        if len(judged) < len(splits.test):
            caveats = [*caveats, f"There was time for {len(judged):,} of the {len(splits.test):,} test pictures."]
        if self._refitted:
            caveats = [
                *caveats,
                "After the test, the classifier was fitted again with the test images, as images are few.",
            ]
        groups = np.array([splits.groups[picture] for picture in judged])
        sizes = found.class_sizes(len(classes))
        low, high = interval(objective, value, found.labels, sizes, groups)
        baseline = guessing_value(objective, self.sizes, sizes)
        if low <= baseline:
            caveats = ["The model does not clearly beat guessing. Check the labels, or add pictures.", *caveats]
        rare = np.flatnonzero((sizes > 0) & (self.sizes < self.sizes.max() / 4))
        if objective == "accuracy" and not np.isin(rare, found.predictions).all():
            caveats = [
                *caveats,
                "It never predicts some rare classes. If they matter, use --objective balanced_accuracy.",
            ]

        verdicts = zip(judged, found.predictions, found.confidences.round(4), strict=True)
        rows = sorted((picture.path, picture.label, classes[label], chance) for picture, label, chance in verdicts)
        write_csv(self.output / "predictions.csv", ["path", "truth", "label", "confidence"], rows)
        result = TrainResult(
            dataset=dataset.name,
            model=self.best.spec.name,
            kind=self.best.trial.kind,
            size=self.best.trial.size,
            objective=objective,
            accuracy=round(value, 2),
            low=round(low, 2),
            high=round(high, 2),
            baseline=round(baseline, 2),
            trained_on=self.best.trial.pictures + self._refitted,
            training_images=self._training_images(),
            judged_pictures=len(judged),
            linear_head_accuracy=self.figure(linear_head),
            output=str(self.output),
            trials=[trial.model_copy(update={"chosen": trial is self.best.trial}) for trial in self.tried],
            device=device_name(self.data.device),
            seconds=round(seconds, 1),
            skipped=[SkippedFile(**each._asdict()) for each in (*dataset.skipped, *splits.skipped)],
            notes=list(dict.fromkeys([*caveats, *notes])),
            caveats=caveats,
            judgement=Judgement.of(found, [picture.path for picture in judged], classes),
        )
        write_result(self.output, result)
        return result

    def _training_images(self) -> int:
        """Those of the whole dataset that are not for testing."""
        whole = self.copies.dataset
        test = whole.splits.get("test") or whole.splits.get("validation") or self.data.splits.test
        return whole.picture_count - len(test) + self._refitted

    @cached_property
    def _split_rows(self) -> list[SplitRow]:
        splits = self.data.splits
        rows = []
        for split in SPLITS:
            for picture in getattr(splits, split):
                content = splits.contents[picture]
                digest = self.copies.original_digests.get(picture.path, content.digest)
                row = (picture.path, picture.label, str(picture.size), split, digest, str(content.copy))
                rows.append(SplitRow(*row, outline_text(content.outline)))
        return rows
