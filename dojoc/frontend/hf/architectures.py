"""Which class of transformers a config stands for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

from dojoc.frontend.hf.repository import Repository, needs_remote_code, quantization_method
from dojoc.options import Options
from dojort.errors import ModelError

_PRECISIONS = {"fp32": torch.float32}  # Loaded so, since a model rounds some constants to the type that it is built in


def load_model(repository: Repository, options: Options, generates: bool = False) -> Any:
    architecture = _language_model(repository) if generates else _saved_architecture(repository)
    return repository.load(architecture, options.weights, _PRECISIONS.get(options.precision or ""))


def is_causal(model: Any) -> bool:
    return type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() and _is_decoder(model.config)


def check_generates(model: Any) -> None:
    """Refuses a model that the user has built, if it cannot generate."""
    name = f"the {type(model).__name__}"
    if not is_causal(model):
        raise _not_causal(name, model.config)
    if model.training:
        raise ModelError(f"{name} is in training mode, which is not for generating: call its eval() first")


def notes_on(model: Any) -> list[str]:
    if not (method := quantization_method(model.config)):
        return []
    dtype = str(model.dtype).removeprefix("torch.")
    return [
        f"Its config says that it is quantised by {method}, which is ignored: its weights count as {dtype}, "
        "unless --weight-format gives their format."
    ]


def most_positions(config: Any) -> int | None:
    longest = getattr(config.get_text_config(), "max_position_embeddings", None)
    return longest if longest and longest > 0 else None


@contextmanager
def checking_length(config: Any, tokens: int) -> Iterator[list[str]]:
    """Gives a note if there are more tokens than the model was made for.

    Rotary positions allow that. A table of positions does not, and tracing then fails far from the cause.
    """
    longest = most_positions(config)
    notes = (
        [f"It is given {tokens:,} tokens, but was made for at most {longest:,}."]
        if longest and tokens > longest
        else []
    )
    try:
        yield notes
    except ModelError as error:
        if not notes:
            raise
        raise ModelError(
            f"the model was made for at most {longest:,} tokens, and fails on {tokens:,}. Give fewer, or time a longer "
            f"one with --arg max_position_embeddings={tokens} --no-weights.\n{error}"
        ) from error


def _saved_architecture(repository: Repository) -> Any:
    """That which was saved, or else the language model or the bare model of its type."""
    config = repository.config
    saved = [config.architectures] if isinstance(config.architectures, str) else config.architectures or []
    if found := [each for name in saved if (each := _model_class(name)) and isinstance(config, each.config_class)]:
        return found[0]
    _refuse_own_code(repository, saved)
    usual = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) if _is_decoder(config) else None
    name = usual or MODEL_MAPPING_NAMES.get(config.model_type)
    if not (architecture := _model_class(name[0] if isinstance(name, tuple) else name or "")):
        raise ModelError(f"{repository.name} does not say which model it is: add `architectures` to its config")
    return architecture


def _language_model(repository: Repository) -> Any:
    config = repository.config
    _refuse_own_code(repository, config.architectures or [])
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or not _is_decoder(config):
        raise _not_causal(repository.name, config)
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _not_causal(name: str, config: Any) -> ModelError:
    kind = "an encoder and a decoder" if config.is_encoder_decoder else "no causal language model"
    return ModelError(
        f"{name} is {kind} ({config.model_type}), and `generate` takes only decoders such as Llama. "
        "`dojoc compile` times one call of it"
    )


def _is_decoder(config: Any) -> bool:
    """BERT and its kin have a causal class too, which serves only if the config asks for it."""
    is_masked = config.model_type in transformers.models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return not config.is_encoder_decoder and (not is_masked or getattr(config, "is_decoder", False))


def _model_class(name: str) -> Any:
    found = getattr(transformers, name, None) if isinstance(name, str) and name[:1].isupper() else None
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model and found.config_class else None  # type: ignore[union-attr]


def _refuse_own_code(repository: Repository, saved: list[str]) -> None:
    """A model of its own may borrow a known type's config."""
    if getattr(repository.config, "auto_map", None) and saved and not any(map(_model_class, saved)):
        raise needs_remote_code(repository.name, saved[0])
