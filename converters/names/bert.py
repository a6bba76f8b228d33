"""BERT on the Hub, bare or with its pre-training or classification heads."""

import re

from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Dialect, Values
from jaxmp.converters.names.table import Table, Tied, layer
from jaxmp.models.bert import NEXT_SENTENCE, BertConfig

_BLOCK: Table = {
    "attention.self.query": "attention.query",
    "attention.self.key": "attention.key",
    "attention.self.value": "attention.value",
    "attention.output.dense": "attention.output",
    "attention.output.LayerNorm": "attention_norm",
    "intermediate.dense": "mlp.up",
    "output.dense": "mlp.down",
    "output.LayerNorm": "mlp_norm",
}


class HubBert(Dialect[BertConfig]):
    title = "BERT"
    config_type = BertConfig
    model_types = ("bert",)
    peft_task = None
    buffers = r"\.(position|token_type)_ids$"
    harmless = (
        *("tie_word_embeddings", "directionality", "classifier_dropout", "pooler_type", "pooler_fc_size"),
        *("pooler_num_attention_heads", "pooler_num_fc_layers", "pooler_size_per_head"),
    )
    names = {
        "bert.embeddings.word_embeddings": "embedding",
        "bert.embeddings.position_embeddings": "positions",
        "bert.embeddings.token_type_embeddings": "token_types",
        "bert.embeddings.LayerNorm": "norm",
        **layer("bert.encoder.layer.{}.", _BLOCK),
        "bert.pooler.dense": "pooler.dense",
        "cls.predictions.transform.dense": "head.dense",
        "cls.predictions.transform.LayerNorm": "head.norm",
        "cls.predictions.bias": "head.bias",
        "cls.predictions.decoder": Tied("embedding"),
        "cls.predictions.decoder.bias": Tied("head.bias"),
    }
    fields = {
        "vocab_size": "vocab_size",
        "hidden_size": "hidden_size",
        "num_layers": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "mlp_size": "intermediate_size",
        "max_positions": ("max_position_embeddings", 512),
        "num_token_types": ("type_vocab_size", 2),
        "activation": ("hidden_act", "gelu"),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
        "init_std": ("initializer_range", 0.02),
    }

    def rename(self, name: str) -> str:
        name = re.sub(r"^(?=embeddings\.|encoder\.|pooler\.)", "bert.", name)
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    def table(self, config: BertConfig, shards: Shards | None = None) -> Table:
        pretraining = shards.has("^cls.seq_relationship") if shards else config.class_names == NEXT_SENTENCE
        classifier = "cls.seq_relationship" if pretraining else "classifier"
        return {**self.names, classifier: "pooler.classifier"}

    def read_config(self, shards: Shards, given: Values) -> Values:
        shards.settings.expect(position_embedding_type="absolute", is_decoder=False)
        has_pooler = shards.has(r"^bert\.pooler\.")
        values: Values = {"lm_head": shards.has(r"^cls\.predictions\."), "pooler": has_pooler}
        if has_pooler and "classifier.weight" in shards.names:
            count = shards.shape("classifier.weight")[0]
            values |= {"num_classes": count, "class_names": _labels(shards.settings, count)}
        elif has_pooler and "cls.seq_relationship.weight" in shards.names:
            count = shards.shape("cls.seq_relationship.weight")[0]
            values |= {"num_classes": count, "class_names": NEXT_SENTENCE}
        return super().read_config(shards, given) | values

    def write_config(self, config: BertConfig, split: int) -> Values:
        values = super().write_config(config, split)
        values["intermediate_size"] = config.mlp_size or 4 * config.hidden_size
        if config.num_classes and config.class_names != NEXT_SENTENCE:
            names = config.class_names or _unnamed(config.num_classes)
            values["id2label"] = dict(enumerate(names))
            values["label2id"] = {name: index for index, name in enumerate(names)}
            values["architectures"] = ["BertForSequenceClassification"]
        else:
            values["architectures"] = ["BertForMaskedLM" if config.lm_head else "BertModel"]
        return values


def _unnamed(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


def _labels(settings: Settings, count: int) -> tuple[str, ...]:
    """The classes' names, if each has one of its own."""
    given = settings.section("id2label").values
    names = tuple(str(given[str(index)]) for index in range(count) if str(index) in given)
    return names if len(set(names)) == count and names != _unnamed(count) else ()


DIALECTS = (HubBert(),)
