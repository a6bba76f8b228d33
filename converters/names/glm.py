"""GLM in THUDM/GLM's files, on the Hub, and in SwissArmyTransformer."""

import re

from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Dialect, Values, need_head_count, without_none
from jaxmp.converters.names.megatron import BLOCK, FIRST_DOWN, FIRST_OUTPUT, LAYER, TRANSFORMER, sat_split_axis
from jaxmp.converters.names.table import Table, layer, prefixed
from jaxmp.errors import JaxmpError
from jaxmp.models.glm import GLMConfig

# The fields that tell the released models apart.
_SHAPE = ("num_layers", "hidden_size", "vocab_size")
_POSITIONS = "transformer.position_embeddings"
_BODY: Table = {
    "word_embeddings": "embedding",
    _POSITIONS: "positions",
    "transformer.block_position_embeddings": "block_positions",
    **layer(LAYER, BLOCK),
    "transformer.final_layernorm": "norm",
}
_TOKEN_FIELDS = (
    "eos_token_id",
    "pad_token_id",
    "sop_token_id",
    "mask_token_ids",
    "gmask_token_id",
    "task_mask",
    "fix_command_token",
)
_NOT_IN_SHAPES = ("num_heads", "pool_token", "class_names", *_TOKEN_FIELDS)


def is_original_glm(shards: Shards) -> bool:
    """transformers uses the same model_type, "glm", for the unrelated GLM-4."""
    return "block_position_encoding" in shards.settings or shards.has("block_position_embeddings")


class _GLM(Dialect[GLMConfig]):
    config_type = GLMConfig
    peft_task = None
    activation = "gelu_tanh"  # what the framework's code computes, whatever its files say

    def export_notices(self, config: GLMConfig) -> list[str]:
        if config.activation == self.activation:
            return []
        return [
            f"{self.title} computes {self.activation} where this model has {config.activation}, which moves logits "
            f"slightly. To undo that on import, pass --config activation={config.activation}."
        ]

    def write_config(self, config: GLMConfig, split: int) -> Values:
        if config.activation not in ("gelu", "gelu_tanh"):
            self.require(config, activation=self.activation)
        if self.target != "sat":  # the only one that stores these two
            self.require(config, norm_eps=1e-5)
            if config.mlp_size is not None:
                self.require(config, mlp_size=4 * config.hidden_size)
        return super().write_config(config, split)

    def _with_released_tokens(self, values: Values) -> Values:
        """The command ids of the released model of this shape, for when no tokenizer gives them."""
        match = self.released(values, *_SHAPE)
        if match is None:
            return values
        _, config = match
        return {name: getattr(config, name) for name in _TOKEN_FIELDS} | values

    def _from_shapes(self, shards: Shards, given: Values, embedding: str) -> Values:
        """The config of files that store no settings. `embedding` is the name of their token table."""
        rows, size = shards.shape(embedding)
        shards.expect_square(FIRST_OUTPUT)
        mlp_size = shards.shape(FIRST_DOWN)[1] * len(shards.ranks)
        values: Values = {
            "vocab_size": rows * len(shards.ranks),
            "hidden_size": size,
            "num_layers": shards.count_layers(),
            "max_positions": shards.shape(f"{_POSITIONS}.weight")[0],
            "mlp_size": None if mlp_size == 4 * size else mlp_size,
        }
        if "num_heads" not in given:
            match = self.released(values, *_SHAPE)
            if match is None:
                raise need_head_count(shards)
            name, config = match
            values["num_heads"] = config.num_heads
            shards.notices.append(f"The shape is that of {name}, so it is read with {config.num_heads} heads.")
        return self._with_released_tokens(values)


class OriginalGLM(_GLM):
    title = "THUDM/GLM"
    layout = "megatron"
    target = "glm"

    def matches(self, shards: Shards) -> bool:
        return shards.has(
            r"^(module\.|model\.|glm\.)*(word_embeddings|transformer\.block_position_embeddings)\.weight$"
        )

    def rename(self, name: str) -> str:
        return re.sub(r"^(module\.|model\.|glm\.)*", "", name)

    def table(self, config: GLMConfig, shards: Shards | None = None) -> Table:
        # GLM's code wraps a model that has a task head. On import, `rename` has taken the prefix off.
        prefix = "model." if config.num_classes and shards is None else ""
        head = {"pool_layer": "pooler.dense", "multichoice_head": "pooler.classifier"}
        return {**prefixed(prefix, _BODY, ""), **head}

    def read_config(self, shards: Shards, given: Values) -> Values:
        if shards.has(r"r_w_bias|attention\.relative\.") or not shards.has("block_position_embeddings"):
            raise JaxmpError(
                f"Unknown architecture in {shards.folder}: transformer.block_position_embeddings.weight is missing, "
                "so it was trained without --block-lm, or with --transformer-xl, or saved without frozen weights."
            )
        given = GLMConfig.check_fields(shards.settings.section("jaxmp_config").values) | given
        values = self._from_shapes(shards, given, "word_embeddings.weight") | given
        if shards.has("^multichoice_head"):
            values["num_classes"] = shards.shape("multichoice_head.weight")[0]
            if "pool_token" not in given:
                shards.notices.append(
                    "The task head reads the first token. If it was trained with another --pool-token, pass "
                    "--config pool_token=start or pad."
                )
        return values

    def write_config(self, config: GLMConfig, split: int) -> Values:
        """GLM's code reads no settings file. This one is for opening the export here again."""
        super().write_config(config, split)
        return {"jaxmp_config": {name: getattr(config, name) for name in _NOT_IN_SHAPES}}


class HubGLM(_GLM):
    title = "Hugging Face GLM"
    model_types = ("glm",)
    activation = "gelu"
    harmless = (
        *("attention_scale", "checkpoint_activations", "checkpoint_num_layers", "parallel_output", "output_predict"),
        *("pool_token", "spell_length", "spell_func", "classifier_dropout"),
    )
    names = _BODY
    fields = {
        "vocab_size": "vocab_size",
        "hidden_size": "hidden_size",
        "num_layers": "num_layers",
        "num_heads": "num_attention_heads",
        "dropout": ("output_dropout_prob", 0.1),
        "attention_dropout": ("attention_dropout_prob", 0.1),
        "embedding_dropout": ("embedding_dropout_prob", 0.1),
        "init_std": ("initializer_range", 0.02),
    }

    def matches(self, shards: Shards) -> bool:
        return super().matches(shards) and is_original_glm(shards)

    def rename(self, name: str) -> str:
        return name.removeprefix("glm.")

    def read_config(self, shards: Shards, given: Values) -> Values:
        shards.settings.expect(block_position_encoding=True, relative_encoding=False)
        values = super().read_config(shards, given) | given
        values |= {"max_positions": shards.settings.get("max_sequence_length", int) + 1, "activation": "gelu"}
        return self._with_released_tokens(values)

    def write_config(self, config: GLMConfig, split: int) -> Values:
        code = {
            "AutoConfig": "configuration_glm.GLMConfig",
            "AutoModel": "modeling_glm.GLMModel",
            "AutoModelForSeq2SeqLM": "modeling_glm.GLMForConditionalGeneration",
        }
        return super().write_config(config, split) | {
            "architectures": ["GLMModel"],
            "auto_map": {auto: f"THUDM/glm-10b--{name}" for auto, name in code.items()},
            "max_sequence_length": config.max_positions - 1,
            "block_position_encoding": True,
            "relative_encoding": False,
            "output_predict": True,
        }


class SatGLM(_GLM):
    title = "SwissArmyTransformer GLM"
    layout = "megatron"
    target = "sat"
    names = {
        **TRANSFORMER,
        _POSITIONS: "positions",
        "mixins.block_position_embedding.block_position_embeddings": "block_positions",
    }
    fields = {
        "vocab_size": "vocab_size",
        "hidden_size": "hidden_size",
        "num_layers": "num_layers",
        "num_heads": "num_attention_heads",
        "max_positions": "max_sequence_length",
        "mlp_size": ("inner_hidden_size", None),
        "norm_eps": ("layernorm_epsilon", 1e-5),
        "dropout": ("hidden_dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.1),
        "task_mask": ("task_mask", None),
    }

    def matches(self, shards: Shards) -> bool:
        return shards.has(r"^mixins\.block_position_embedding\.")

    def read_config(self, shards: Shards, given: Values) -> Values:
        settings = shards.settings
        if settings.path is None:
            return self._from_shapes(shards, given, "transformer.word_embeddings.weight")
        settings.expect(layernorm_order="pre")
        shards.expect_square(FIRST_OUTPUT)
        values = super().read_config(shards, given) | given
        values["fix_command_token"] = settings.get("tokenizer_model_type", str, "") != "glm-10b"
        values["embedding_dropout"] = values["dropout"]
        return self._with_released_tokens(values)

    def write_config(self, config: GLMConfig, split: int) -> Values:
        return without_none(super().write_config(config, split)) | {
            "model_class": "GLMModel",
            "layernorm_order": "pre",
            "model_parallel_size": split,
            "block_lm": True,
            "cloze_eval": True,
            "tokenizer_model_type": "glm-large" if config.fix_command_token else "glm-10b",
        }

    def split_axis(self, config: GLMConfig, name: str, usual: int | None) -> int | None:
        return sat_split_axis(config.vocab_size, name, usual)


DIALECTS = (HubGLM(), SatGLM(), OriginalGLM())
