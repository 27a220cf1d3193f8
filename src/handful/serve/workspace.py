"""The classifier that the page edits. It is held in memory, and no file changes."""

import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

from handful.classifier.model import Model, build_model
from handful.classifier.model_selection import select_head
from handful.classifier.summary import format_accuracy_lines
from handful.classifier.support_set import (
    DecodedExample,
    SupportSet,
    SupportUpdate,
    create_empty_support_set,
    extend_support_set,
)
from handful.data.decoding import ImageInput, create_thumbnail, learn_intensity_scale
from handful.data.intensity import IntensityScale, fit_intensity_scale
from handful.data.labels import LabelledImages, normalize_label
from handful.data.locations import find_image
from handful.encoders.encoder import Encoder
from handful.errors import HandfulError, UnreadableImageError
from handful.explain.saliency import Explainer, Explanation
from handful.heads.base import Head
from handful.inference.engine import create_engine

_MAX_LABEL_LENGTH = 200
_MAX_LISTED_EXAMPLES = 24


class NotReadyError(HandfulError):
    """The workspace has fewer than two classes."""


class Workspace:
    """A support set that may have any number of classes, and the model that is fitted to it on demand."""

    def __init__(self, encoder: Encoder, head: Head, model: Model | None = None) -> None:
        self.encoder, self.head = encoder, head.resolve(bool(encoder.spec.gaussian_dim))
        self.engine = model.get_engine() if model else create_engine(encoder)
        self.support_set = model.support_set if model else create_empty_support_set(encoder)
        self.saved_support_set = self.support_set  # As last loaded or downloaded.
        self._model = model
        # While all examples of more than 8 bits are uploads, they can be encoded again under a wider scale.
        self._high_depth_uploads: list[DecodedExample] | None = (
            None if self.support_set.intensity_scale else []
        )
        self._explainer: Explainer | None = None
        self._thumbnails: dict[str, bytes] = {}
        self._update_lock, self._explainer_lock = threading.RLock(), threading.Lock()

    @property
    def is_ready(self) -> bool:
        return len(self.support_set.classes) > 1

    @property
    def has_unsaved_changes(self) -> bool:
        return self.support_set is not self.saved_support_set and bool(self.support_set.examples)

    def get_model(self) -> Model:
        """Return the model, which is fitted again if the support set has changed."""
        with self._update_lock:
            if not self.is_ready:
                raise NotReadyError("The classifier needs examples of at least two classes first.")
            if self._model is None:
                selection = select_head(self.support_set, self.head)
                self._model = build_model(self.encoder, self.support_set, selection, engine=self.engine)
            self._model = self._model.refit_head(self.support_set)
            return self._model

    def add_examples(self, images: list[ImageInput], label: str) -> SupportUpdate:
        """Add all of `images` or none."""
        if not 0 < len(label.strip()) <= _MAX_LABEL_LENGTH:
            raise HandfulError(
                f"A class needs a name of 1 to {_MAX_LABEL_LENGTH} characters, as in ?label=cat."
            )
        required_scale = None if self._high_depth_uploads is None else learn_intensity_scale(images)
        with self._update_lock:
            support_set, reencoded = self._widen_scale(required_scale)
            update = extend_support_set(
                self.engine, support_set, LabelledImages(images, [label] * len(images))
            )
            self.support_set = update.support_set
            if required_scale:
                self._high_depth_uploads = (reencoded or self._high_depth_uploads or []) + update.added
            for item in reencoded + update.added:
                self._thumbnails[item.example.fingerprint] = create_thumbnail(
                    item.source, item.intensity_scale
                )
            return update

    def remove_examples(self, label: str, fingerprint: str | None = None) -> None:
        """Remove the class `label`, or only its example with `fingerprint`."""
        with self._update_lock:
            keep_mask = [
                example.identity != (normalize_label(label), fingerprint or example.fingerprint)
                for example in self.support_set.examples
            ]
            if all(keep_mask):
                missing = f"example: '{fingerprint}' in '{label}'" if fingerprint else f"class: '{label}'"
                raise HandfulError(f"There is no such {missing}.")
            self.support_set = self.support_set.select_examples(keep_mask)

    def explain_image(self, image: ImageInput) -> Explanation:
        with self._explainer_lock:
            model = self.get_model()
            if self._explainer is None or self._explainer.model is not model:
                self._explainer = Explainer(model)
            return self._explainer.explain_image(image, with_attention=False)

    def get_thumbnail(self, fingerprint: str) -> bytes | None:
        """Return a JPEG of an uploaded example, or of one that is still at its recorded location."""
        if fingerprint in self._thumbnails:
            return self._thumbnails[fingerprint]
        examples, scale = self.support_set.examples, self.support_set.intensity_scale
        example = next((example for example in examples if example.fingerprint == fingerprint), None)
        source = find_image(fingerprint, self.encoder.spec.size, scale, example.location) if example else None
        if source is not None:
            with suppress(UnreadableImageError):
                self._thumbnails[fingerprint] = create_thumbnail(source, scale)
        return self._thumbnails.get(fingerprint)

    def get_state(self) -> dict[str, Any]:
        """Return the body of `GET /classes`."""
        with self._update_lock:
            examples_by_label = defaultdict(list)
            for example in self.support_set.examples:
                entry = {"name": example.file_name, "id": example.fingerprint}
                examples_by_label[normalize_label(example.label)].append(entry)
            return {
                "classes": [
                    {"label": label, "count": len(examples), "examples": examples[-_MAX_LISTED_EXAMPLES:]}
                    for label, examples in examples_by_label.items()
                ],
                "ready": self.is_ready,
                "unsaved": self.has_unsaved_changes,
                "accuracy": format_accuracy_lines(self.get_model().summary) if self.is_ready else [],
            }

    def _widen_scale(self, required_scale: IntensityScale | None) -> tuple[SupportSet, list[DecodedExample]]:
        """Return the support set under a scale that covers `required_scale`, and the re-encoded uploads."""
        scale = fit_intensity_scale([self.support_set.intensity_scale, required_scale])
        if not required_scale or scale == self.support_set.intensity_scale:
            return self.support_set, []
        identities = [example.identity for example in self.support_set.examples]
        current_identities = set(identities)
        uploads = {
            item.example.identity: item
            for item in self._high_depth_uploads or ()
            if item.example.identity in current_identities
        }
        unchanged = self.support_set.select_examples([identity not in uploads for identity in identities])
        data = LabelledImages(
            [item.source for item in uploads.values()], [item.example.label for item in uploads.values()]
        )
        update = extend_support_set(self.engine, replace(unchanged, intensity_scale=scale), data)
        return update.support_set, update.added
