"""The data set of the classify task."""

import copy
from collections.abc import Sequence

import numpy as np

from jaxmp.data.examples import Draw, Examples, Extent, digest
from jaxmp.data.padding import Arrays, padded
from jaxmp.data.unknowns import Unknowns
from jaxmp.errors import JaxmpError
from jaxmp.models.text_format import Pair
from jaxmp.tasks.base import check_length
from jaxmp.tasks.classify.classes import class_of, classes_of
from jaxmp.tasks.classify.data import Labelled
from jaxmp.tasks.classify.options import SEQ_LENGTH, ClassifyOptions
from jaxmp.tasks.pairs import PairLayout
from jaxmp.tasks.reading import Reading, need_tokenizer

_PLACEHOLDER = 0  # stands for an answer of one token, which the model never reads


class Texts(Examples):
    """A batch holds the model's inputs and each example's class, under `classes`. For cloze, it also has these:

    places: the tokens whose logits predict a label word.
    words: the ids to score there, padded with -1.

    If every label word is one token, an example is one row, whose logits score all the words. Otherwise it has a row
    for each class, and the arrays are [examples, classes, ...].
    """

    packs = True

    def __init__(self, options: ClassifyOptions, reading: Reading, records: list[Labelled]) -> None:
        model = reading.model
        self._model = model
        self._format = model.text_format
        self._tokenizer = need_tokenizer(model)
        self.seq_length = options.seq_length or min(SEQ_LENGTH, model.position_limit or SEQ_LENGTH)
        check_length(model, self.seq_length)

        self.corrected = self._tokenizer.specials.corrected
        self.records = records
        self.names = classes_of(options, model, records)
        self.classes = np.array([class_of(record, self.names) for record in records])

        text = options.prompt or self._format.text_separator.join(f"{{{field}}}" for field in records[0].texts)
        self._prompt = self._format.classification_prompt(self._tokenizer, text, cloze=bool(options.words))
        self._words = self._encode_words(options.words)
        self._row_for_each_class = any(len(word) > 1 for word in self._words)
        answers = self._words if self._row_for_each_class else [[_PLACEHOLDER]]
        self._rows_per_example = len(answers)

        self.contexts, self.truncated = self._encode_texts(reading, longest_answer=max(map(len, answers)))
        pairs = []
        for context in self.contexts:
            mask_index = self._prompt.mask_index(self._tokenizer, context)
            pairs += [Pair(context, [*self._prompt.answer_prefix, *answer], mask_index) for answer in answers]
        self._layout = PairLayout(model, pairs)

    def __len__(self) -> int:
        return len(self.records)

    def unknowns(self) -> Unknowns:
        unknowns = Unknowns(self._tokenizer)
        for record, context in zip(self.records, self.contexts, strict=False):
            unknowns.add(context, record.texts.values())
        return unknowns

    def first(self, count: int) -> "Texts":
        part = copy.copy(self)  # with the same widths, so that it needs no further compilations
        part.records = self.records[:count]
        part.classes = self.classes[:count]
        return part

    def batch(self, indices: np.ndarray, rows: np.ndarray, draw: Draw) -> Arrays:
        pair_indices = self._pairs_of(indices)
        pair_rows = self._pairs_of(rows)
        if self._has_answers:
            arrays = self._layout.inputs(pair_indices, pair_rows)
        else:
            arrays = self._layout.context_inputs(pair_indices, pair_rows)
        if self._words:
            words = padded(self._words, max(map(len, self._words)), -1)
            arrays["places"] = self._places([self._layout.pairs[pair_indices[row]] for row in pair_rows])
            arrays["words"] = np.tile(words if self._row_for_each_class else words.T, (len(rows), 1))
        if self._row_for_each_class:
            arrays = {name: x.reshape(len(rows), self._rows_per_example, *x.shape[1:]) for name, x in arrays.items()}
        return arrays | {"classes": self.classes[indices[rows]]}

    def extents(self, indices: np.ndarray) -> list[Extent]:
        pairs = self._pairs_of(indices)
        if not self._has_answers:
            return [self._layout.context_extent(pairs)]
        extents = self._layout.extents(pairs)
        return [extent._replace(lengths=extent.lengths.reshape(len(indices), -1)) for extent in extents]

    def with_widths(self, widths: Sequence[int]) -> "Texts":
        examples = copy.copy(self)
        if self._has_answers:
            examples._layout = self._layout.with_widths(*widths)
        else:
            examples._layout = self._layout.with_widths(context_width=widths[0])
        return examples

    def fingerprint(self) -> str:
        pairs = self._layout.pairs[: len(self) * self._rows_per_example]
        return digest(self.classes, self._words, *(pair.context for pair in pairs))

    def further_facts(self) -> dict[str, object]:
        return {"examples": len(self)}

    @property
    def _has_answers(self) -> bool:
        """Whether the model reads more than the prompt: a start token, or a label word's own tokens."""
        return self._format.answers_in_blank or self._format.encoder_decoder or self._row_for_each_class

    def _pairs_of(self, examples: np.ndarray) -> list[int]:
        return (examples[:, None] * self._rows_per_example + np.arange(self._rows_per_example)).ravel().tolist()

    def _places(self, pairs: Sequence[Pair]) -> np.ndarray:
        """[pairs, tokens of the longest word]. A shorter word repeats its last place."""
        prefix = len(self._prompt.answer_prefix)
        longest = max(map(len, self._words))
        rows = []
        for pair in pairs:
            if self._format.answers_at_mask:
                first = pair.mask_index
            else:
                first = self._layout.answer_start(pair) + prefix
                if self._model.shift_labels:  # a token is predicted at the one before it
                    first -= 1
            word_length = len(pair.answer) - prefix
            rows.append(first + np.minimum(np.arange(longest), word_length - 1))
        return np.stack(rows)

    def _encode_words(self, words: Sequence[str]) -> list[list[int]]:
        first_prompt = self._prompt.template.fill(self.records[0].texts)
        encoded = self._format.encode_label_words(self._tokenizer, first_prompt, words)
        if len(set(map(tuple, encoded))) < len(words):
            raise JaxmpError(f"The tokenizer reads two of the label words {list(words)} alike. Choose others.")
        long_words = [word for word, ids in zip(words, encoded, strict=True) if len(ids) > 1]
        if not long_words:
            return encoded
        if self._format.answers_at_mask:
            raise JaxmpError(
                f"{long_words[0]!r} is several tokens, but {type(self._model).__name__} fills one mask. "
                "Choose another label word."
            )
        suffix = self._format.label_word_suffix(self._model.config)
        return [[*ids, *suffix] for ids in encoded]

    def _encode_texts(self, reading: Reading, longest_answer: int) -> tuple[list[list[int]], int]:
        """The context of each record, and how many of them were truncated."""
        template = self._prompt.template
        room = self.seq_length - self._prompt.special_tokens
        if not (self._format.encoder_decoder or self._format.answers_at_mask):  # the answer follows in the same row
            room -= longest_answer
        rows = [record.texts for record in self.records]
        encoded = reading.tokenised(
            [template.parts, room, digest(*rows)], lambda: template.encode(self._tokenizer, rows, room)
        )
        return [self._prompt.context(ids) for ids, _ in encoded], sum(truncated for _, truncated in encoded)
