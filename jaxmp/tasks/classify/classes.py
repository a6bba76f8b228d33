"""Which label each class stands for."""

from jaxmp.errors import JaxmpError, some
from jaxmp.models.base import Model
from jaxmp.tasks.classify.data import Labelled, class_names
from jaxmp.tasks.classify.options import ClassifyOptions


def classes_of(options: ClassifyOptions, model: Model, records: list[Labelled]) -> tuple[str, ...]:
    """The label of each label word, or of each output of the model's head."""
    config = model.config
    from_pretraining = model.text_format.has_pretraining_head(config)
    if options.label_words:
        return classes_of_words(options, records, () if from_pretraining else config.class_names)
    if from_pretraining or not config.num_classes:
        raise JaxmpError("This model has no classification head. Train one, or classify by cloze, with --label-words.")
    return config.class_names or _numbers(config.num_classes)


def classes_of_words(options: ClassifyOptions, records: list[Labelled], known: tuple[str, ...] = ()) -> tuple[str, ...]:
    """The label that each label word stands for. `known` are the classes that the model was trained on."""
    if options.paired_labels:
        return options.paired_labels
    words = options.words
    if len(known) == len(words) and set(class_names(records)) <= set(known):
        return words if set(known) == set(words) else known
    # The words are the labels if most labels spell one. An error then names the stray label, and not the others.
    spelled = sum(record.label in words for record in records)
    return words if spelled > len(records) / 2 else _numbers(len(words))


def class_of(record: Labelled, names: tuple[str, ...]) -> int:
    """The index of the record's label among `names`, or -1 if it has none."""
    if record.label is None:
        return -1
    if record.label not in names:
        raise JaxmpError(
            f"{record.where} has the label {record.label!r}, but the classes are {some(names, 8)}. Correct it; or "
            f"for cloze, pair each label with its word, as in --label-words {record.label}=WORD,..."
        )
    return names.index(record.label)


def _numbers(count: int) -> tuple[str, ...]:
    return tuple(str(number) for number in range(count))
