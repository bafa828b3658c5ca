"""Fill gaps and score words from both sides, with any causal language model.

lm = bothways.load()
lm.fill("The ___ barked at the ___{1} all night.")
lm.score("She poured the [[coffee]] into her mug.")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bothways.errors import BothwaysError
    from bothways.evaluation import evaluate
    from bothways.language_model import LanguageModel, load
    from bothways.results import EvalResult, Fill, FillResult, ScoreResult, Span, Word

__version__ = "0.1.0"
__all__ = [
    "BothwaysError",
    "EvalResult",
    "Fill",
    "FillResult",
    "LanguageModel",
    "ScoreResult",
    "Span",
    "Word",
    "evaluate",
    "load",
]

# PyTorch takes seconds to import, which `bothways --help` must not wait for.
_HOMES = {
    "BothwaysError": "errors",
    "evaluate": "evaluation",
    "LanguageModel": "language_model",
    "load": "language_model",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'bothways' has no attribute {name!r}")
    return getattr(import_module(f"bothways.{_HOMES.get(name, 'results')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
