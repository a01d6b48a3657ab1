"""`dojoc.generate`: times a request to a language model and, given a prompt, computes its answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dojoc.api import begin_reading, require_transformers
from dojoc.generation.figures import Steps, compile_decode, compile_step, figures
from dojoc.generation.request import Request, check_options
from dojoc.options import Options
from dojoc.progress import progress
from dojort.dtypes import Array
from dojort.errors import DoesNotFitError, InputError, ModelError, OptionError
from dojort.program.program import Program

if TYPE_CHECKING:
    from dojoc.generation.language_model import LanguageModel


def generate(
    model: Any,
    *,
    new_tokens: int,
    batch: int = 1,
    prompt_tokens: int | None = None,
    prompt: str | Sequence[int] | None = None,
    tokenizer: Any = None,
    args: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """The figures of one request for each of `batch` users. docs/language-models.md lists the keys.

    `model` is `"hf:ORG/NAME"`, a folder with a config.json, such a file, or a model of transformers. With `prompt`,
    which is text or token ids, the programs are also run. `args` change fields of the config, and `options` are those
    of `dojoc.compile`.
    """
    checked = Options.from_keywords(**options)
    check_request(checked, batch, prompt_tokens, prompt, new_tokens)
    checked = checked.model_copy(update={"weights": prompt is not None})
    language_model = open_language_model(model, checked, args or {})
    if prompt is None:
        assert prompt_tokens is not None
        return _timed(language_model, Request(batch, prompt_tokens, new_tokens), checked)[0]
    if (repository := language_model.repository) and not repository.has_weights:
        raise ModelError(f"{repository.name} is a config without weights: give --prompt-tokens N in place of --prompt")
    if isinstance(prompt, str):
        tokenizer = tokenizer or language_model.tokenizer()
    ids = _checked_ids(tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else prompt, language_model.config)
    result, steps, prefill = _timed(language_model, Request(batch, len(ids), new_tokens), checked)
    progress.info(f"computing token 1 of {new_tokens:,}")
    outputs = prefill.run({"input_ids": np.tile(ids, (steps.prefill_batch, 1))})
    del prefill  # It holds a copy of the weights.
    tokens = _decoded(language_model, steps, outputs, checked)
    text, notes = _text(tokens, tokenizer, language_model.model)
    return result | {"notes": result["notes"] + notes, "token_ids": tokens, "text": text}


def check_request(options: Options, batch: int, prompt_tokens: int | None, prompt: Any, new_tokens: int) -> None:
    check_options(options)
    if (prompt is None) == (prompt_tokens is None):
        raise OptionError("give either --prompt-tokens N, to time a request, or --prompt TEXT, to compute it too")
    if prompt is not None and not options.weights:
        raise OptionError("--prompt needs the weights: leave out --no-weights, or give --prompt-tokens N")
    Request(batch, 1 if prompt_tokens is None else prompt_tokens, new_tokens)


def open_language_model(model: Any, options: Options, args: Mapping[str, Any]) -> LanguageModel:
    begin_reading(model, options)
    require_transformers()
    from dojoc.generation.language_model import LanguageModel

    return LanguageModel(model, options, args)


def _timed(model: LanguageModel, request: Request, options: Options) -> tuple[dict[str, Any], Steps, Program]:
    steps = model.steps(request)
    decode, memory = compile_decode(steps, options)
    while True:
        try:
            prefill = compile_step("prefill", steps.prefill, options)
        except DoesNotFitError:
            if steps.prefill_batch == 1:
                raise
            steps = replace(steps, prefill=model.prefill(-(-steps.prefill_batch // 2), request))
        else:
            return figures(steps, prefill.summary(), decode.summary(), memory), steps, prefill


def _decoded(model: LanguageModel, steps: Steps, prefilled: Mapping[str, Array], options: Options) -> list[int]:
    """The first user's new tokens. Every user has the same prompt, so one prefill serves them all."""
    request = steps.request

    def for_all(name: str) -> Array:
        return prefilled[name][np.arange(request.batch) % steps.prefill_batch]

    tokens = [for_all("next_token")]
    if request.decode_steps:
        decode = compile_step("whole decode", model.whole_decode(steps, for_all), options)
        for position in range(request.prompt_tokens, request.length - 1):
            progress.info(f"computing token {len(tokens) + 1:,} of {request.new_tokens:,}")
            tokens.append(decode.run({"input_ids": tokens[-1], "position": position})["next_token"])
    return [int(each[0, 0]) for each in tokens]


def _checked_ids(prompt: Any, config: Any) -> Array:
    ids, vocabulary = np.asarray(prompt), config.get_text_config(decoder=True).vocab_size
    if not ids.size:
        raise InputError("the prompt has no tokens")
    if ids.dtype.kind not in "iu" or ids.shape[-1:] != (ids.size,):
        raise InputError("the prompt must be one text, or one list of token ids")
    if outside := ids[(ids < 0) | (ids >= vocabulary)].tolist():
        raise InputError(f"the prompt has the token {outside[0]}, but the model's vocabulary has {vocabulary:,}")
    return ids.ravel()


def _text(tokens: list[int], tokenizer: Any, model: Any) -> tuple[str | None, list[str]]:
    """Up to the token with which the model ends its answer, if it gives one."""
    endings = np.ravel(model.generation_config.eos_token_id).tolist()
    count = next((at + 1 for at, token in enumerate(tokens) if token in endings), len(tokens))
    note = f"The model ends its text with token {count:,}. The times are still for all {len(tokens):,}."
    text = None if tokenizer is None else tokenizer.decode(tokens[:count], skip_special_tokens=True)
    return text, [note] * (count < len(tokens))
