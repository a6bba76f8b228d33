"""Next-token prediction on packed documents."""

from dataclasses import dataclass

import numpy as np

from jaxmp.data.padding import IGNORED, Arrays
from jaxmp.errors import JaxmpError
from jaxmp.kernels.array_ops import segment_starts
from jaxmp.models.base import Model
from jaxmp.tasks.base import check_length
from jaxmp.tasks.lm.options import LMOptions
from jaxmp.tasks.pretraining import Pretraining, Window
from jaxmp.tasks.preview import marked


@dataclass(frozen=True, kw_only=True)
class LM(LMOptions, Pretraining):
    """Documents are packed into rows, and none sees another. Every token but a document's first is predicted once."""

    name = "lm"

    def frame(self, model: Model) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if model.tokenizer is None:
            return (), ()
        eos = model.tokenizer.specials.roles.get("eos")
        after = model.config.eos_token_id[:1] if eos is None else (eos,)
        return model.text_format.document_prefix(model.tokenizer), after

    def windows(self, model: Model) -> tuple[int, int]:
        objectives = model.text_format.objectives
        if LM.name not in objectives:
            remedy = f"Use --task {objectives[0]}." if objectives else "Choose a causal model."
            raise JaxmpError(f"{type(model).__name__} does not predict the next token of a text. {remedy}")
        check_length(model, self.seq_length)
        return self.seq_length, 1

    def example(self, model: Model, window: Window) -> Arrays:
        padding = (0, self.seq_length - len(window.ids))
        ids = np.pad(window.ids, padding)
        segments = np.pad(window.documents, padding, constant_values=window.documents[-1] + 1)
        labels = np.pad(window.ids, padding, constant_values=IGNORED)
        if not model.shift_labels:  # the loss will not shift them, nor stop at the end of a document
            labels = np.where(segment_starts(segments[None])[0], IGNORED, labels)
            labels = np.append(labels[1:], IGNORED)
        inputs = {"input_ids": ids, "segment_ids": segments, "labels": labels} | model.text_format.causal_inputs()
        return inputs | model.text_format.padding_inputs(np.arange(self.seq_length) < len(window.ids))

    def shown(self, model: Model, example: Arrays) -> str:
        labelled = example["labels"] >= 0
        if not model.shift_labels:  # each label is that of the next token
            labelled = np.roll(labelled, 1)
        trained = labelled & ~segment_starts(example["segment_ids"][None])[0]
        trained[0] = False  # nothing predicts it
        length = np.flatnonzero(trained).max(initial=0) + 1
        return marked(model.tokenizer, example["input_ids"][:length].tolist(), trained[:length].tolist())
