"""A saved model, loaded and ready to predict."""

import math
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from safetensors import SafetensorError
from torch import nn

from metarank_core.datasets import Dataset, Picture, Skipped, UnreadablePicture
from metarank_core.datasets.decoding import Encoded, IntensityScale, decode
from metarank_core.datasets.in_memory import encoded
from metarank_core.errors import InputError, cause_of
from metarank_core.features.chunks import decoded_chunks
from metarank_core.features.extractor import Extractor
from metarank_core.finetune.evaluation import Evaluation
from metarank_core.finetune.pictures import labels_of
from metarank_core.metrics.arrays import Floats, softmax
from metarank_core.metrics.classifier import views_of
from metarank_core.model.folder import read_record
from metarank_core.model.inputs import Input, list_inputs
from metarank_core.model.results import Prediction, Predictions
from metarank_core.model.weights import saved_classifier, saved_frozen_network, saved_network
from metarank_core.progress import Progress, silent
from metarank_core.settings import Precision, load_settings


class Logits(NamedTuple):
    model: Floats
    # Of the network's own last layer. They differ from the model's where a classifier or a blend stands in for that.
    linear_head: Floats


class Tested(NamedTuple):
    pictures: Sequence[Picture]
    evaluation: Evaluation
    skipped: Sequence[Skipped] = ()
    linear_head: Evaluation | None = None


class Predictor:
    """Several threads may use it at once, and it can be sent to another process."""

    def __init__(
        self,
        folder: str | Path,
        module: nn.Module | None = None,
        device: str | None = None,
        precision: Precision | None = None,
    ) -> None:
        settings = load_settings(device=device, precision=precision)
        self.folder = Path(folder).expanduser().absolute()
        self.record = record = read_record(self.folder)
        self.classes = self.record.classes
        self._loaded_with = (self.folder, module, device, precision)
        try:
            self.spec = saved_network(self.folder, self.record, module)
            self.classifier = None if record.kind == "finetuned" else saved_classifier(self.folder, record)
            running = (settings.precision, settings.device)
            self._frozen = None
            if record.blend and (frozen := record.blend.frozen):
                self._frozen = Extractor(saved_frozen_network(self.folder, record, frozen), *running, int8=frozen.int8)
                self._frozen.load()
            needs_depths = bool(self.classifier and not self._frozen)
            self._extractor = Extractor(self.spec, *running, int8=record.int8, depths=needs_depths)
            self._extractor.load()
        except InputError:
            raise
        except (OSError, KeyError, ValueError, FloatingPointError, SafetensorError) as error:
            raise InputError(f"The model in {self.folder} is damaged: {cause_of(error)}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._loaded_with

    def predict(self, pictures: Any) -> Predictions:
        """Classify one image or several: files, folders, archives, PIL images, bytes, open files, arrays, tensors, or
        a data frame's column of them. The result's `skipped` names the unreadable ones."""
        return Predictions(list(self.stream(pictures)))

    def stream(self, pictures: Any, progress: Progress = silent) -> Iterator[Prediction | Skipped]:
        """As `predict`, with only a few decoded images in memory."""
        with ExitStack() as opened:
            inputs, skipped = list_inputs(pictures, opened)
            yield from skipped
            results = opened.enter_context(closing(self._run(inputs)))
            for number, result in enumerate(results):
                if isinstance(result, Skipped):
                    yield result
                else:
                    yield Prediction(
                        path=inputs[number].path,
                        label=self.classes[result.model.argmax()],
                        confidence=round(float(softmax(result.model[None]).max()), 4),
                    )
                progress("Classifying", number + 1, len(inputs))

    def logits(self, images: Sequence[Any]) -> Floats:
        """Of shape (images, classes), for images in memory."""
        return self._logits([self._decode(encoded(image)) for image in images]).model

    def judge(
        self, dataset: Dataset, pictures: Sequence[Picture], deadline: float = math.inf, progress: Progress = silent
    ) -> Tested:
        """Evaluate on those of the images that can be read before the deadline."""
        inputs = (Input(picture.path, partial(dataset.read, picture)) for picture in pictures)
        labels = labels_of(pictures, self.classes)
        judged, skipped, evaluations, linear_evaluations = [], [], [], []
        with closing(self._run(inputs, deadline)) as results:
            for row, result in enumerate(results):
                if isinstance(result, Skipped):
                    skipped.append(result)
                else:
                    judged.append(pictures[row])
                    evaluations.append(Evaluation.of(result.model[None], labels[row : row + 1]))
                    linear_evaluations.append(Evaluation.of(result.linear_head[None], labels[row : row + 1]))
                progress("Testing", row + 1, len(pictures))
        if not judged:
            raise InputError(f"No image could be read. For example, {skipped[0].path!r}: {skipped[0].reason}.")
        return Tested(judged, Evaluation.joined(evaluations), skipped, Evaluation.joined(linear_evaluations))

    def _decode(self, image: Encoded) -> Image.Image:
        scale = self.record.scale
        return decode(image, self.record.decoding_side, IntensityScale(*scale) if scale else None)

    def _logits(self, images: Sequence[Image.Image]) -> Logits:
        outputs = self._extractor(images)
        linear = np.asarray(outputs.logits, dtype=float)
        if linear.shape[1:] != (len(self.classes),):
            raise InputError(f"The model in {self.folder} is damaged: its outputs do not match its classes.")
        if not self.classifier:
            return Logits(linear, linear)
        features = self._frozen(images) if self._frozen else outputs
        logits = self.classifier.logits(views_of(features.features, features.depths))
        if blend := self.record.blend:
            logits = blend.network_weight * linear + blend.classifier_weight * logits
        return Logits(logits, linear)

    def _run(self, inputs: Iterable[Input], deadline: float = math.inf) -> Generator[Logits | Skipped]:
        """A result for each input, in order, until the deadline."""

        def read(each: Input) -> Image.Image | Skipped:
            try:
                return self._decode(each.read())
            except UnreadablePicture as error:
                return Skipped(each.path, str(error))

        with closing(decoded_chunks(read, inputs)) as chunks:
            for chunk in chunks:
                images = [image for image in chunk if not isinstance(image, Skipped)]
                rows = map(Logits, *self._logits(images), strict=True) if images else iter(())
                yield from (each if isinstance(each, Skipped) else next(rows) for each in chunk)
                if time.monotonic() > deadline:
                    return
