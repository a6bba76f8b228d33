"""A PyTorch model with a layer that we lack, ported as the manual says."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxmp
from jaxmp import nn
from tests.helpers import arrays, assert_close, assert_same_bits, mesh, random_ids, share

IDS = random_ids((2, 5), 101)


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.attention = nn.Attention(24, 6, dropout=0.1, rngs=rngs)
        self.up = nn.Linear({"embed": 24}, {"mlp": 50}, rngs=rngs)
        self.gain = nn.param({"mlp": 50}, nnx.initializers.ones, rngs=rngs)
        self.down = nn.Linear({"mlp": 50}, {"embed": 24}, bias=False, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(x, mask=nn.Mask(causal=True))
        return x + self.down(jax.nn.sigmoid(self.up(x)) * nn.read(self, self.gain))


class Ported(nnx.Module):
    def __init__(self, rngs):
        self.embedding, self.layers = nn.Embedding(101, 24, rngs=rngs), nn.Stack(Layer, 2, rngs=rngs)

    def __call__(self, input_ids):
        return self.embedding.attend(self.layers(self.embedding(input_ids)))


def test_a_state_dict_gives_pytorchs_logits_on_a_mesh():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    linear, names = torch.nn.Linear, ("query", "key", "value", "output")
    theirs = torch.nn.ModuleDict({"embedding": torch.nn.Embedding(101, 24), "layers": torch.nn.ModuleList()})
    x = theirs.embedding(torch.tensor(IDS))
    for _ in range(2):
        theirs.layers.append(layer := torch.nn.ModuleDict({"up": linear(24, 50), "down": linear(50, 24, bias=False)}))
        layer.attention = torch.nn.ModuleDict({name: linear(24, 24) for name in names})
        layer.gain = torch.nn.Parameter(torch.randn(50))
        heads = (layer.attention[name](x).unflatten(-1, (6, 4)).transpose(1, 2) for name in names[:3])
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + layer.attention.output(mixed.transpose(1, 2).flatten(2))
        x = x + layer.down(layer.up(x).sigmoid() * layer.gain)

    model = jaxmp.restore(Ported, theirs.state_dict(), mesh=mesh("2x4"))
    assert_close(nnx.jit(lambda model: model(IDS))(model), (x @ theirs.embedding.weight.T).detach())
    assert share(model.layers.block.attention.query.weight[...]) == 1 / 4
    with pytest.raises(jaxmp.JaxmpError, match=r"embedding\.weight cannot be read.*\.float\(\)"):
        jaxmp.restore(Ported, theirs.bfloat16().state_dict())


@pytest.fixture(scope="module")
def weights():
    return {path.removeprefix("params."): value for path, value in arrays(jaxmp.init(Ported)).items()}


def test_arrays_in_the_models_own_shapes(weights):
    model = jaxmp.restore(Ported, weights, mesh=mesh("1x2"), param_dtype="bfloat16")
    assert_same_bits(arrays(model), {f"params.{name}": value.astype("bfloat16") for name, value in weights.items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers.1.gain": None}, r"lack layers\.1\.gain"),
        ({"layers.1.gain": None, "blocks.1.gain": np.ones(50)}, r"Did you mean 'layers\.1\.gain'"),
        ({"layers.0.up.weight": np.ones((24, 50))}, r"the model's has \(50, 24\)\. Transpose it"),
        ({"layers.0.gain": np.ones(50, np.int8)}, "quantised"),
        ({"layers.0.gain": {"value": 1}}, "is a dict, not an array"),
    ],
)
def test_mistakes(change, message, weights):
    with pytest.raises(jaxmp.JaxmpError, match=message):
        jaxmp.restore(Ported, {name: value for name, value in (weights | change).items() if value is not None})
