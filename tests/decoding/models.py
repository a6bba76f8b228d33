"""Models with each kind of KV cache, and the results that a plain call of one implies."""

import jax
import numpy as np

from jaxmp.models import Llama4Config, MistralConfig
from tests.helpers import TINY_GLM, TINY_LLAMA, TINY_T5

_SIZES = {"vocab_size": 251, "hidden_size": 32, "num_heads": 4, "num_kv_heads": 2, "mlp_size": 20, "init_std": 0.2}
WINDOWED = MistralConfig(**_SIZES, num_layers=5, sliding_window=5, sliding_layers=(True, False))
_PATTERN = {"sparse_layers": (False, True), "rotary_layers": (True, False), "chunked_layers": (True, False)}
CHUNKED = Llama4Config(**_SIZES, **_PATTERN, num_layers=4, num_experts=4, expert_size=10, attention_chunk=6)
CONFIGS = {"llama": TINY_LLAMA, "glm": TINY_GLM, "t5": TINY_T5, "windowed": WINDOWED, "chunked": CHUNKED}


def plain_log_probabilities(model, prompt, new):
    """[new, vocab], before each of the tokens `new`, from one call without a cache."""
    text = [*prompt, *new]
    logits = np.asarray(model([text + [0] * (-len(text) % 64)]).logits)  # one length, so one program
    return np.asarray(jax.nn.log_softmax(logits[0, len(prompt) - 1 : len(text) - 1]))
