"""A Hugging Face language model, as the graphs of its steps."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import transformers

from dojoc.frontend.hf.architectures import check_generates, checking_length, load_model, notes_on
from dojoc.frontend.hf.cache import ROW_AXIS, FixedCache
from dojoc.frontend.hf.repository import Repository
from dojoc.frontend.hf.steps import CACHE, decode_graph, prefill_graph, resumed_decode_graph
from dojoc.generation.figures import Steps
from dojoc.generation.request import Request
from dojoc.ir.graph import Graph, Value
from dojoc.ir.ops.capacity import assuming_load
from dojoc.model_names import is_hugging_face
from dojoc.options import Options
from dojoc.progress import progress
from dojort.dtypes import Array
from dojort.errors import ModelError, OptionError


class LanguageModel:
    """Its weights are read only when a graph is asked for."""

    def __init__(self, model: Any, options: Options, args: Mapping[str, Any]) -> None:
        self._given, self._options = model, options
        self.repository = Repository.open(os.fspath(model), args) if is_hugging_face(model) else None
        if not self.repository and not isinstance(model, transformers.PreTrainedModel):
            raise ModelError(
                f"`generate` needs a Hugging Face language model, to handle its cache, and "
                f"{model if isinstance(model, str | os.PathLike) else f'a {type(model).__name__}'} is none: "
                "give hf:ORG/NAME, a folder with a config.json, or such a file"
            )
        if args and not self.repository:
            raise OptionError(
                "args= changes a config before its model is built: build the model so, or give its folder"
            )
        self.config = (self.repository or model).config

    @cached_property
    def model(self) -> Any:
        if self.repository:
            return load_model(self.repository, self._options, generates=True)
        check_generates(self._given)
        return self._given

    def tokenizer(self) -> Any:
        if not self.repository:
            raise OptionError("a prompt in words needs tokenizer=; or give its token ids")
        return self.repository.tokenizer()

    def steps(self, request: Request) -> Steps:
        model = self.model
        with checking_length(self.config, request.length - 1) as length_notes:  # The last token is never read.
            prefill = self.prefill(request.batch, request)
        mean, last = (self._cache(prefill, request, rows) for rows in (request.mean_rows, _last_rows(request)))
        progress.info("tracing the decode step")
        with assuming_load(self._options.timed_load) as notes:
            decode = decode_graph(model, request.batch, mean)
        growth = sum(value.bytes for value in last.values()) / sum(value.bytes for value in mean.values())
        return Steps(request, prefill, decode, growth, (*notes, *notes_on(model), *length_notes))

    def prefill(self, batch: int, request: Request) -> Graph:
        model = self.model
        progress.info("tracing the prefill step")
        with assuming_load(self._options.timed_load):
            return prefill_graph(model, batch, request.prompt_tokens)

    def whole_decode(self, steps: Steps, contents: Callable[[str], Array]) -> Graph:
        """With room for every token, and a cache that starts from the prefill's outputs."""
        cache = self._cache(steps.prefill, steps.request, _last_rows(steps.request))
        return resumed_decode_graph(self.model, steps.request.batch, cache, contents, steps.request.prompt_tokens)

    def _cache(self, prefill: Graph, request: Request, rows: Callable[[float], int]) -> dict[str, Value]:
        layers, found = FixedCache(self.model.config), {}
        for output, value in prefill.outputs.items():
            if output != (name := output.removeprefix(CACHE)):
                shape = [request.batch, *value.shape[1:]]
                if most := layers.most_rows(name):
                    shape[ROW_AXIS] = rows(most)
                found[name] = replace(value, shape=tuple(shape))
        return found


def _last_rows(request: Request) -> Callable[[float], int]:
    return lambda most: int(min(most, request.length))
