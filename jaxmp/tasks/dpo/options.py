"""The options of the dpo task."""

from dataclasses import dataclass

from jaxmp.errors import real_number, whole_number
from jaxmp.options.flag import Section
from jaxmp.tasks.options import chat_flag, source_length_flag, target_length_flag

DPO = Section("Task dpo")
LENGTH = 512  # the default for a prompt and for an answer, if the model's positions allow it


@dataclass(frozen=True, kw_only=True)
class DPOOptions:
    beta: float = DPO.flag(0.1, "The larger, the closer the model stays to its reference.")
    reference: str | None = DPO.flag(
        None, "The reference model.", metavar="SOURCE", shown_default="the model as it starts"
    )
    source_length: int | None = source_length_flag()
    target_length: int | None = target_length_flag()
    chat: bool | None = chat_flag()

    def __post_init__(self) -> None:
        real_number("beta", self.beta, least=1e-9)
        for name in ("source_length", "target_length"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
