"""The rotary settings of transformers' LLaMA-like configs."""

from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.names.dialect import Values, without_none
from jaxmp.errors import JaxmpError, unknown
from jaxmp.nn import RopeScaling
from jaxmp.nn.rotary import YARN_FIELDS, yarn_magnitude

_KINDS = ("default", "linear", "llama3", "yarn", "dynamic")
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_LLAMA3_KEYS = ("low_freq_factor", "high_freq_factor")
# transformers reads none of these for the other kinds of scaling, and never `finetuned`.
_KNOWN = (
    *(*_LLAMA3_KEYS, *YARN_FIELDS, _ORIGINAL_LENGTH, "factor", "mscale", "mscale_all_dim"),
    *("rope_theta", "partial_rotary_factor", "finetuned"),
)


def rope_settings(settings: Settings) -> Settings:
    """transformers 4 has `rope_scaling` and top-level keys; version 5 has everything in `rope_parameters`."""
    values = {key: settings.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    values |= settings.section("rope_scaling").values
    values |= settings.section("rope_parameters").values
    return Settings(values, settings.path)


def read_rope_scaling(settings: Settings, max_positions: int) -> Values | None:
    """The fields of a `RopeScaling`, or None if there is no scaling."""
    rope = rope_settings(settings)
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    if kind not in _KINDS:
        raise unknown(f"rope scaling in {settings.path}:", kind, _KINDS)
    rope.expect(llama_4_scaling_beta=0)
    for key, value in rope.values.items():
        if isinstance(value, dict):
            raise JaxmpError(
                f"{settings.path} has rotary settings for {key} alone, but all layers must share theirs. "
                "If they are the same for all, move them up into rope_parameters."
            )
    rope.warn_of_unknown(_KNOWN)
    if kind == "default":
        return None
    if kind == "linear":
        return {"kind": kind, "factor": rope.get("factor", float)}
    if kind == "dynamic":
        return {"kind": kind, "factor": rope.get("factor", float), "original_max_positions": max_positions}

    original = settings.get(_ORIGINAL_LENGTH, float, rope.get(_ORIGINAL_LENGTH, float, max_positions))
    scaling: Values = {"kind": kind, "original_max_positions": original}
    if kind == "llama3":
        return scaling | {key: rope.get(key, float) for key in ("factor", *_LLAMA3_KEYS)}
    return scaling | _read_yarn(rope, rope.get("factor", float, max_positions / max(original, 1)))


def write_rope_scaling(scaling: RopeScaling | None) -> Values:
    """Keys of config.json, in the older spelling, which transformers 5 reads too."""
    if scaling is None:
        return {"rope_scaling": None}
    values: Values = {"rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind == "dynamic":  # transformers takes the original length from the model's
        return {"rope_scaling": values, "max_position_embeddings": scaling.original_max_positions}
    if scaling.kind != "linear":
        values[_ORIGINAL_LENGTH] = scaling.original_max_positions
        values |= {key: getattr(scaling, key) for key in (YARN_FIELDS if scaling.kind == "yarn" else _LLAMA3_KEYS)}
    return {"rope_scaling": without_none(values)}


def _read_yarn(rope: Settings, factor: float) -> Values:
    attention_factor = rope.get("attention_factor", float, None)
    weight = rope.get("mscale", float, 0)
    counterweight = rope.get("mscale_all_dim", float, 0)
    if attention_factor is None and weight and counterweight:  # DeepSeek's way of giving it
        attention_factor = yarn_magnitude(factor, weight) / yarn_magnitude(factor, counterweight)
    return {
        "factor": factor,
        "attention_factor": attention_factor,
        "beta_slow": rope.get("beta_slow", float, 0) or RopeScaling.beta_slow,
        "beta_fast": rope.get("beta_fast", float, 0) or RopeScaling.beta_fast,
        "truncate": rope.get("truncate", bool, True),
    }
