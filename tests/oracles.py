"""PyTorch and transformers, for the tests that have them installed."""

import ml_dtypes
import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)

_DECODER = {
    "vocab_size": 211,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "eos_token_id": 2,
}
_T5 = {"vocab_size": 211, "d_model": 32, "d_kv": 8, "d_ff": 50, "num_layers": 3, "num_decoder_layers": 2}
_T5 |= {"num_heads": 12, "relative_attention_max_distance": 20, "decoder_start_token_id": 0}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_BERT = {key: _DECODER[key] for key in list(_DECODER)[:5]}

MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "llama3-tied": (
        "LlamaForCausalLM",
        _DECODER | {"tie_word_embeddings": True, "rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 64}},
    ),
    "llama-biased": (
        "LlamaForCausalLM",
        _DECODER
        | {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "num_key_value_heads": 6}
        | {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    ),
    "glm": ("GlmForCausalLM", _DECODER | {"head_dim": 8}),
    "glm4": ("Glm4ForCausalLM", _DECODER | {"head_dim": 8}),
    "t5": ("T5ForConditionalGeneration", _T5),
    "t5-v1.1": ("T5ForConditionalGeneration", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("MT5ForConditionalGeneration", _T5),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 211, "n_embd": 48, "n_layer": 2, "n_head": 6, "eos_token_id": 2}),
    "bert": ("BertForMaskedLM", _BERT),
    "bert-pretraining": ("BertForPreTraining", _BERT),
    "bert-classifier": ("BertForSequenceClassification", _BERT | {"num_labels": 3}),
    "bert-bare": ("BertModel", _BERT),
}


def random_model(name):
    """Every parameter is random, biases and norms too, so that none can be dropped unnoticed."""
    kind, settings = MODELS[name]
    kind = getattr(transformers, kind)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval()
    if name == "t5-v1.1":
        model.lm_head.weight = torch.nn.Parameter(model.shared.weight.clone())
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            scale = parameter.ndim == 1 and key.endswith("weight")
            # T5 does not scale its scores, and starts its queries smaller instead.
            parameter.normal_(float(scale), 0.2 / (8**0.5 if key.endswith(".q.weight") else 1))
    return model


def randomised(config):
    """A causal model of transformers' `config`, whose every parameter is random."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2)
    return model


def call(model, **inputs):
    with torch.no_grad():
        return model(**{k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in inputs.items()})


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.detach().numpy()


def torch_weights(path, **options):
    contents = torch.load(path, **{"weights_only": False, "map_location": "cpu", **options})
    return {name: to_numpy(tensor) for name, tensor in contents.get("module", contents).items()}


def rewrite(path, change, **options):
    """Apply `change` to the state dict in a torch file."""
    contents = torch.load(path, weights_only=False, map_location="cpu")
    change(contents.get("module", contents))
    torch.save(contents, path, **options)


def new_tokens(model, ids, mask=None, **options):
    """transformers' generation: each row's new tokens up to its end token, and the beams' scores."""
    mask = np.ones_like(ids) if mask is None else mask
    out = model.generate(
        torch.tensor(ids),
        attention_mask=torch.tensor(mask),
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    ends = np.reshape(options.get("eos_token_id", model.generation_config.eos_token_id), -1)
    rows = out.sequences[:, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()
    rows = [row[: next((i for i, token in enumerate(row) if token in ends), len(row))] for row in rows]
    return rows, getattr(out, "sequences_scores", None)
