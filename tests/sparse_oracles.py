"""Tiny random models of the sparse families in transformers."""

import copy
import functools

from tests.oracles import randomised, torch, transformers

SIZES = {"vocab_size": 211, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 3, "num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.3}
# Scout's scaling, which blends no frequencies.
_SCOUT = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}
FAMILIES = {
    "mixtral": _BALANCED | {"num_local_experts": 5, "sliding_window": 5},
    "qwen3_moe": _BALANCED
    | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 8, "mlp_only_layers": [1]},
    "glm4_moe": {"n_routed_experts": 9, "num_experts_per_tok": 4, "n_group": 3, "topk_group": 2, "n_shared_experts": 2}
    | {"moe_intermediate_size": 8, "routed_scaling_factor": 2.5, "use_qk_norm": True, "attention_bias": True},
    # The gate and the up projection together are as wide as the model, so their fused matrices are square.
    "llama4_text": {"num_local_experts": 5, "intermediate_size": 12, "intermediate_size_mlp": 20}
    | {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 2, "attention_chunk_size": 6, "floor_scale": 4}
    | {"attn_scale": 0.5, "rope_parameters": _SCOUT | {"original_max_position_embeddings": 32}},
}


@functools.cache
def _first(family):
    model = randomised(transformers.AutoConfig.for_model(family, **SIZES | copy.deepcopy(FAMILIES[family])))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.randn_like(buffer) * 0.2)
    return model


def sparse_model(family):
    return copy.deepcopy(_first(family))
