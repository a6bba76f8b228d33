"""The tokenizer, chat template and end tokens that an adapter was trained with."""

import dataclasses
from pathlib import Path

from jaxmp.converters.checkpoint import Checkpoint
from jaxmp.converters.layouts.generation import GENERATION, read_generation
from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.resolving import Overrides
from jaxmp.converters.tokens import check_tokenizer_fits, with_tokenizer
from jaxmp.data.tokenizers.reading import has_tokenizer, with_settings_from


def with_adapters_tokenizer(found: Checkpoint, folder: Path, overrides: Overrides) -> Checkpoint:
    """Whatever of these `folder` holds replaces the base's, unless the user has given another."""
    config = found.config
    tokenizer = found.tokenizer
    if overrides.tokenizer is None and has_tokenizer(folder):
        config, tokenizer = with_tokenizer(config, overrides.fields, folder, overrides.tokenizer_family)
    elif overrides.tokenizer is None and tokenizer is not None:
        tokenizer = with_settings_from(tokenizer, folder)

    generation = read_generation(folder)
    stops = Settings(generation, folder / GENERATION).whole_numbers("eos_token_id")
    if tokenizer is not None and tokenizer != found.tokenizer:
        check_tokenizer_fits(tokenizer, config)
        bases_stops = found.tokenizer.specials.stop if found.tokenizer else ()
        # Training ends an answer with the first, so a changed end token goes there.
        stops = [*(index for index in tokenizer.specials.stop if index not in bases_stops), *stops]
    if stops and "eos_token_id" not in overrides.fields:
        config = config.replace(eos_token_id=tuple(dict.fromkeys([*stops, *config.eos_token_id])))
    return dataclasses.replace(found, config=config, tokenizer=tokenizer, generation=generation or found.generation)
