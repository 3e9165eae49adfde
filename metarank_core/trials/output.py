"""The folder of one job. It holds the best model so far, and only the last best is tested."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from metarank_core.datasets import SPLITS, Picture
from metarank_core.features.device import device_name
from metarank_core.finetune.evaluation import Evaluation
from metarank_core.metrics.objectives import guessing_value, interval
from metarank_core.model.folder import replace_model
from metarank_core.model.predictor import Predictor, Tested
from metarank_core.model.record import ModelRecord
from metarank_core.model.results import Judgement
from metarank_core.model.splits import SplitRow, outline_text, write_splits
from metarank_core.results import SkippedFile
from metarank_core.spreadsheets import write_csv
from metarank_core.trial import Trial
from metarank_core.trials.candidate import Candidate
from metarank_core.trials.card import write_result
from metarank_core.trials.data import TrialData
from metarank_core.trials.failures import model_at_fault
from metarank_core.trials.frozen import FrozenModel
from metarank_core.trials.reading import ShrunkCopies
from metarank_core.trials.result import TrainResult
from metarank_core.trials.running import metric_of
from metarank_core.version import __version__


@dataclass
class Output:
    data: TrialData
    folder: Path
    copies: ShrunkCopies
    tried: list[Trial] = field(default_factory=list)
    best: Candidate | None = None
    # The test images that the saved model has learnt since it was tested.
    _refitted: int = 0

    def offer(self, candidate: Candidate) -> bool:
        """Save it if it is the best so far."""
        is_best = not self.best or candidate.replaces(self.best, self.data.objective)
        if is_best:
            self.keep(candidate)
        self.tried.append(candidate.trial)
        return is_best

    def keep(self, candidate: Candidate) -> None:
        """Make it the model in the folder."""
        spec = candidate.spec
        classes = self.data.splits.classes
        record = ModelRecord(
            model=spec.name,
            source=spec.source,
            licence=spec.licence,
            kind=candidate.trial.kind,
            classes=list(classes),
            preprocessing=spec.preprocessing,
            decoding_side=self.data.side,
            scale=self.data.dataset.scale,
            int8=candidate.int8,
            blend=candidate.blend,
            objective=self.data.objective,
            recipe=candidate.trial.recipe,
            version=__version__,
        )

        def write(staging: Path) -> None:
            candidate.save(staging, classes)
            write_splits(staging, (row._replace(split="train") if self._refitted else row for row in self._split_rows))

        with model_at_fault():
            replace_model(self.folder, record, write)
        self.best = candidate

    def saved_model(self) -> Predictor:
        assert self.best
        return Predictor(self.folder, self.best.spec.module, str(self.data.device), self.data.precision)

    def test(self, pictures: Sequence[Picture], deadline: float) -> Tested:
        """The model as a user will load it."""
        return self.saved_model().judge(self.data.dataset, pictures, deadline, self.data.progress)

    def test_and_refit(self) -> Tested:
        """Test the best model, which is frozen, and then fit its classifier to the test images too."""
        assert self.best and self.best.frozen
        frozen = self.best.frozen
        test = self.data.splits.test
        extraction = self.data.extraction(self.data.frozen_extraction(frozen.spec).extractor, test)
        extraction.extend(len(test), least=len(test))
        rows = self.data.rows(extraction)
        evaluation = Evaluation.of(frozen.classifier.logits(rows.views), rows.labels)
        linear_head = Evaluation.of(frozen.rows.head().logits(rows.views[0]), rows.labels)
        self._refitted = len(test)
        refitted = FrozenModel.fit(frozen.spec, frozen.rows + rows, frozen.classifier.views)
        self.keep(replace(self.best, save=refitted.save))
        return Tested(test, evaluation, linear_head=linear_head)

    def conclude(self, tested: Tested, seconds: float, caveats: list[str], notes: list[str]) -> TrainResult:
        """Write the best model's evaluation into its folder. Unlike `notes`, `caveats` name no file."""
        assert self.best
        judged, found = tested.pictures, tested.evaluation
        linear_head = None if self.best.trial.kind == "finetuned" else tested.linear_head
        splits, dataset, objective = self.data.splits, self.data.dataset, self.data.objective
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
        baseline = guessing_value(objective, self.data.sizes, sizes)
        if low <= baseline:
            caveats = ["The model does not clearly beat guessing. Check the labels, or add pictures.", *caveats]
        rare = np.flatnonzero((sizes > 0) & (self.data.sizes < self.data.sizes.max() / 4))
        if objective == "accuracy" and not np.isin(rare, found.predictions).all():
            caveats = [
                *caveats,
                "It never predicts some rare classes. If they matter, use --objective balanced_accuracy.",
            ]

        verdicts = zip(judged, found.predictions, found.confidences.round(4), strict=True)
        rows = sorted((picture.path, picture.label, classes[label], chance) for picture, label, chance in verdicts)
        write_csv(self.folder / "predictions.csv", ["path", "truth", "label", "confidence"], rows)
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
            linear_head_accuracy=metric_of(linear_head, self.data) if linear_head else None,
            output=str(self.folder),
            trials=[trial.model_copy(update={"chosen": trial is self.best.trial}) for trial in self.tried],
            device=device_name(self.data.device),
            seconds=round(seconds, 1),
            skipped=[SkippedFile(**each._asdict()) for each in (*dataset.skipped, *splits.skipped)],
            notes=list(dict.fromkeys([*caveats, *notes])),
            caveats=caveats,
            judgement=Judgement.of(found, [picture.path for picture in judged], classes),
        )
        write_result(self.folder, result)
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
