"""Turns what the user names as a drafter into a `Drafter`."""

import os
from pathlib import Path
from typing import Any

from specc.drafters.formats import zlab
from specc.drafters.formats.checkpoint import Config
from specc.drafters.ngram import Ngram
from specc.drafters.protocol import Drafter
from specc.drafters.small_model import SmallModel
from specc.sources import Source, check_same_tokenizer, load_source, locate
from specc.sources.files import read_optional_json
from specc.sources.location import public_name

# Keys that mark a drafter which reads hidden states. Loading one as a language model would only confuse.
_OTHER_FORMATS = {
    "speculators_model_type": "the speculators format",
    "target_layer_ids": "DeepSpec's format",
    "ptd_token_id": "P-EAGLE",
    "draft_vocab_size": "EAGLE-3",
}


def read_drafter(draft: Any, target: Source, trust_code: bool) -> Drafter:
    if isinstance(draft, Drafter):
        return draft
    if isinstance(draft, str) and draft == "ngram":
        return Ngram()
    if isinstance(draft, str | os.PathLike):
        config = Config(
            public_name(draft), read_optional_json(_folder(locate(draft, weights=False)) / "config.json")
        )
        if "dflash_config" in config.values and "speculators_model_type" not in config.values:
            drafter = zlab.read(config, _folder(locate(draft)))
            drafter.name = config.name
            return drafter
        for key, name in _OTHER_FORMATS.items():
            if key in config.values:
                raise config.unsupported(name)
    source = load_source(draft, trust_code=trust_code)
    check_same_tokenizer(target, source)
    return SmallModel(source)


def _folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent
