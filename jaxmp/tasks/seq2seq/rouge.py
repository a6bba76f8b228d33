"""ROUGE for any script. rouge-score's own tokenizer keeps only a to z and digits."""

import functools
import re
import unicodedata
from collections.abc import Sequence

from jaxmp.imports import import_quietly

KINDS = ("rouge1", "rouge2", "rougeL")
# Scripts without spaces count by the character: Han, kana, Thai, Lao, Burmese and Khmer.
_UNSPACED = (
    "\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
)


class _Words:
    """A tokenizer for rouge-score, which stems English as its own does."""

    def __init__(self) -> None:
        self._stem = functools.cache(import_quietly("nltk.stem.porter").PorterStemmer().stem)

    def tokenize(self, text: str) -> list[str]:
        text = unicodedata.normalize("NFKC", text).lower()
        # Letters, marks and numbers stay.
        text = "".join(character if unicodedata.category(character)[0] in "LMN" else " " for character in text)
        words = re.findall(f"[{_UNSPACED}]|[^ {_UNSPACED}]+", text)
        return [self._stem(word) if word.isascii() and len(word) > 3 else word for word in words]


def rouge(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """The mean F1 out of 100, with English stemmed."""
    words = _Words()
    scorer = import_quietly("rouge_score.rouge_scorer").RougeScorer(KINDS, tokenizer=words)
    totals = dict.fromkeys(KINDS, 0.0)
    for target, prediction in zip(targets, predictions, strict=True):
        # Equal texts get the full score, even if they have no bigram, or no word at all.
        same = (words.tokenize(target) or target) == (words.tokenize(prediction) or prediction)
        for kind, score in scorer.score(target, prediction).items():
            totals[kind] += 1 if same else score.fmeasure
    return {kind: 100 * total / len(targets) for kind, total in totals.items()}
