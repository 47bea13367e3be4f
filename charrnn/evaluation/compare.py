"""What distinguishes several models: their names and their training settings."""

from collections.abc import Sequence

import msgspec

from charrnn.checkpoint.model_file import Model
from charrnn.config import Config


def get_distinct_names(models: Sequence[Model]) -> list[str]:
    names = [model.name for model in models]
    return names if len(set(names)) == len(names) else [str(model.display_path) for model in models]


def find_differing_settings(models: Sequence[Model]) -> list[dict[str, str]]:
    """Returns each model's formatted value of every setting that is not the same in all of them."""
    defaults = msgspec.structs.asdict(Config())  # for the settings that an older file lacks
    rows = [
        {key: _format_setting(model.settings.get(key, value)) for key, value in defaults.items()}
        for model in models
    ]
    keys = [key for key in defaults if len({row[key] for row in rows}) > 1]
    return [{key: row[key] for key in keys} for row in rows]


def _format_setting(value: object) -> str:
    match value:
        case list() | tuple():
            return ",".join(map(_format_setting, value)) or "none"
        case None | bool():
            return str(value).lower()
        case float():
            return f"{value:g}"
    return str(value).replace("\n", r"\n").replace("\t", r"\t")
