"""What the families with mixtures of experts share on the Hub."""

from typing import ClassVar

from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Values
from jaxmp.converters.names.llama import HubLlamaLike
from jaxmp.converters.names.table import Table, prefixed
from jaxmp.errors import JaxmpError, whole_number
from jaxmp.models.sparse import SparseConfig

PROJECTIONS: Table = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
HUB_EXPERTS: Table = {"mlp.gate": "mlp.router", **prefixed("mlp.experts.*.", PROJECTIONS, "mlp.experts.")}


class HubSparse[C: SparseConfig](HubLlamaLike[C]):
    """The count of experts, and the balance loss."""

    # The keys that transformers reads the count from. An export uses the first.
    expert_count_keys: ClassVar[tuple[str, ...]] = ("num_local_experts", "num_experts")
    has_balance_loss: ClassVar[bool] = True  # whether transformers adds one for this family, when asked
    default_kv_heads: ClassVar[int] = 8  # where the key is missing; a null means as many as the query heads
    default_max_positions = 131072
    harmless = (*HubLlamaLike.harmless, "output_router_logits", "router_aux_loss_coef")  # unless `has_balance_loss`

    def read_config(self, shards: Shards, given: Values) -> Values:
        settings = shards.settings
        values = super().read_config(shards, given) | self._read_expert_count(settings)
        if "num_key_value_heads" not in settings.values:
            values["num_kv_heads"] = self.default_kv_heads
        if self.has_balance_loss and settings.get("output_router_logits", bool, False):
            values["balance_loss"] = settings.get("router_aux_loss_coef", float, 0.001)
        return values

    def write_config(self, config: C, split: int) -> Values:
        self.require(config, mlp_bias=False)
        values = super().write_config(config, split) | {self.expert_count_keys[0]: config.num_experts}
        if self.has_balance_loss and config.balance_loss:
            values |= {"output_router_logits": True, "router_aux_loss_coef": config.balance_loss}
        return values

    def export_notices(self, config: C) -> list[str]:
        if config.balance_loss and not self.has_balance_loss:
            return [f"transformers has no balance loss for {self.hub_class}, so the export leaves that setting out."]
        return []

    def _read_expert_count(self, settings: Settings) -> Values:
        counts = {key: positive(settings, key) for key in self.expert_count_keys if key in settings}
        if len(set(counts.values())) > 1:
            raise JaxmpError(f"{settings.path} gives two counts of experts, {counts}. Remove the wrong one.")
        return {"num_experts": max(counts.values())} if counts else {}  # our defaults are transformers'


def positive(settings: Settings, key: str, default: int | None = None) -> int:
    return whole_number(f"{key!r} in {settings.path}", settings.get(key, int, default))


def layer_numbers(settings: Settings, key: str) -> list[int]:
    """The list under `key`, which is empty if there is none."""
    numbers = settings.get(key, list, [])
    for number in numbers:
        whole_number(f"Each entry of {key!r} in {settings.path}", number, least=0)
    return numbers
