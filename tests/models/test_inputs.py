"""What a model is called with."""

import numpy as np
import pytest
from flax import nnx

import jaxmp
from jaxmp import JaxmpError
from tests.helpers import TINY_GLM, TINY_LLAMA, TINY_T5, assert_close, mean_loss, random_ids, tiny

IDS = random_ids((2, 6))


def with_value(value, dtype=np.int64):
    ids = IDS.astype(dtype)
    ids[1, 4] = value
    return ids


@pytest.mark.parametrize("call", [lambda model, **inputs: model(**inputs), jaxmp.generate], ids=["call", "generate"])
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": with_value(1002)}, r"input_ids\[1, 4\] is id 1002.*1002 rows.*resize_embeddings\(model, 1003\)"),
        ({"input_ids": with_value(-1)}, "is id -1.*attention_mask"),
        ({"input_ids": with_value(2**32 + 5)}, "is id 4294967301"),
        ({"input_ids": with_value(2**63 + 5, np.uint64)}, "is id 9223372036854775813"),
        ({"input_ids": IDS + 0.5}, r"must be integers, not float64 \(such as \d+.5\)"),
        ({"input_ids": "hello"}, "Encode text with a tokenizer"),
        ({"input_ids": IDS[0]}, r"must be \[batch, seq\]"),
        ({"input_ids": IDS[:, :0]}, "at least one token"),
        ({"input_ids": random_ids((1, 66))}, "Position 65 .* outside the model's 65 positions"),
        ({"position_ids": np.full((2, 2, 6), 70)}, "Position 70 .* outside the model's 65 positions"),
        ({"position_ids": np.full((2, 2, 6), -2)}, "Position -2"),
        ({"position_ids": np.zeros((2, 5), int)}, r"must have the shape \(2, 2, 6\)"),
        ({"position_ids": np.zeros((2, 6), int)}, r"must have the shape \(2, 2, 6\)"),
        ({"attention_mask": np.array([3, 4])}, "prefix_length="),
        ({"attention_mask": np.full((2, 1, 6, 6), -1e9)}, "additive mask"),
        ({"prefix_length": [3, 7]}, "between 0 and the sequence's 6 tokens, not 7"),
        ({"prefix_length": [2, 2], "segment_ids": np.arange(6) // 3}, "cannot pack several"),
        ({"segment_ids": -IDS}, "segment_ids"),
        ({"inputs_embeds": np.zeros((2, 6, 48))}, "exactly one of"),
        ({"atention_mask": IDS}, "Did you mean 'attention_mask'"),
    ],
)
def test_bad_input_is_named(call, inputs, message):
    with pytest.raises(JaxmpError, match=message):
        call(tiny(TINY_GLM), **{"input_ids": IDS, **inputs})


def test_inside_a_users_jit_a_bad_id_gives_nan():
    model = tiny(TINY_LLAMA, "1x2")
    forward, loss = nnx.jit(lambda model, ids: model(ids).logits), nnx.jit(mean_loss)
    for bad in (251, -1):
        logits = np.asarray(forward(model, with_value(bad)))
        assert np.isfinite(logits[0]).all() and np.isnan(logits[1, 4:]).all()
    assert np.isnan(loss(model, {"input_ids": IDS, "labels": with_value(251)}))
    ignored = [loss(model, {"input_ids": IDS, "labels": with_value(label)}) for label in (-1, -100, 250)]
    assert ignored[0] == ignored[1] != ignored[2]


@pytest.mark.parametrize("config", [TINY_GLM, TINY_LLAMA], ids=["glm", "llama"])
def test_embeddings_may_stand_for_ids(config):
    model = tiny(config, "2x3")
    embeds = model.embedding(IDS)
    assert_close(model(inputs_embeds=embeds).logits, model(IDS).logits, atol=1e-5)
    assert_close(model(inputs_embeds=np.asarray(embeds)).logits, model(IDS).logits, atol=1e-5)


@pytest.mark.parametrize("config", [TINY_GLM, TINY_LLAMA], ids=["glm", "llama"])
def test_padding_on_either_side_changes_nothing(config):
    model, row = tiny(config), IDS[0, :4]
    padded = model([[0, 0, *row], [*row, 0, 0]], [[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]]).logits
    alone = model([row]).logits[0]
    assert_close(padded[0, 2:], alone, atol=1e-5)
    assert_close(padded[1, :4], alone, atol=1e-5)


def test_keywords_belong_to_their_model():
    with pytest.raises(JaxmpError, match="Unknown Llama input 'prefix_length'"):
        tiny(TINY_LLAMA)(IDS, prefix_length=[1, 2])
    with pytest.raises(JaxmpError, match=r"call jaxmp\.lm_loss"):
        tiny(TINY_LLAMA)(IDS, labels=IDS)
    with pytest.raises(JaxmpError, match=r"decoder_input_ids\[1, 4\] is id 251"):
        tiny(TINY_T5)(IDS, decoder_input_ids=with_value(251))
