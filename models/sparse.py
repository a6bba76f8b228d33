"""What the LLaMA-like families with mixtures of experts share."""

from dataclasses import dataclass

from flax import nnx

from jaxmp import nn
from jaxmp.models.llama import LlamaConfig
from jaxmp.models.text_format import MASKED_CAUSAL, TextFormat
from jaxmp.nn.block import FeedForward
from jaxmp.nn.params import Initializer


@dataclass(frozen=True, kw_only=True)
class SparseConfig(LlamaConfig):
    """Every layer is sparse, unless a family overrides `is_sparse`. `mlp_size` is the width of the dense layers."""

    num_experts: int
    experts_per_token: int
    expert_size: int | None = None  # the width of one expert; by default, mlp_size
    balance_loss: float = 0.0  # the coefficient of the load-balancing loss

    @property
    def expert_width(self) -> int:
        return self.expert_size or self.mlp_size

    @property
    def routing(self) -> nn.Routing:
        return nn.Routing()

    @property
    def shared_size(self) -> int | None:
        """The width of the shared experts together, if the family has any."""
        return None

    @property
    def text_format(self) -> TextFormat:
        """Even padding on the right needs a mask, or it would count in the load and the balance loss."""
        return MASKED_CAUSAL

    def is_sparse(self, number: int) -> bool:
        return True

    def make_mlp(self, sparse: bool, init: Initializer, rngs: nnx.Rngs) -> FeedForward:
        if not sparse:
            return super().make_mlp(sparse, init, rngs)
        return nn.MixtureOfExperts(
            self.hidden_size,
            self.expert_width,
            experts=self.num_experts,
            experts_per_token=self.experts_per_token,
            routing=self.routing,
            shared_size=self.shared_size,
            activation=self.activation,
            balance_loss=self.balance_loss,
            output_dropout=self.dropout,
            init=init,
            rngs=rngs,
        )
