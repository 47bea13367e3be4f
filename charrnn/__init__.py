"""Learn any text one character at a time, then write more of it and score it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

if TYPE_CHECKING:
    from charrnn.api import *  # noqa: F403
    from charrnn.checkpoint.model_file import Model as Model
    from charrnn.errors import CharrnnError as CharrnnError
    from charrnn.errors import SettingError as SettingError
    from charrnn.evaluation.classify import Classification as Classification
    from charrnn.evaluation.metrics import Evaluation as Evaluation
    from charrnn.evaluation.score import LineScore as LineScore
    from charrnn.evaluation.score import Span as Span
    from charrnn.evaluation.score import Token as Token
    from charrnn.generation.fill import Filled as Filled
    from charrnn.generation.predict import Candidate as Candidate
    from charrnn.generation.translate import Translation as Translation
    from charrnn.training.events import TrainResult as TrainResult
else:
    _EXPORTS = {
        "api": "bleu classify download evaluate export fill fill_lines generate info load predict"
        " predict_lines report sample samples score stream train translate",
        "checkpoint.model_file": "Model",
        "errors": "CharrnnError SettingError",
        "evaluation.classify": "Classification",
        "evaluation.metrics": "Evaluation",
        "evaluation.score": "LineScore Span Token",
        "generation.fill": "Filled",
        "generation.predict": "Candidate",
        "generation.translate": "Translation",
        "training.events": "TrainResult",
    }
    _MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        """Imports `name` on first access, so that `charrnn --help` does not import the API."""
        if name == "sklearn":  # not in __all__, since it needs an extra
            return import_module("charrnn.sklearn")
        if name not in _MODULES:
            raise AttributeError(f"module 'charrnn' has no attribute {name!r}")
        return getattr(import_module(f"charrnn.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
