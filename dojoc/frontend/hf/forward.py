"""One call of a model, with the inputs that its kind takes."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from dojoc.frontend.hf.architectures import is_causal, most_positions, notes_on
from dojoc.frontend.hf.wrapper import Wrapper
from dojoc.frontend.names import check_names
from dojoc.options import Options
from dojort.errors import ModelError

_TOKENS, _PIXELS, _AUDIO_SAMPLES = 128, 224, 16_000  # Where neither the user nor the config gives a length
_ONE_LABEL_EACH = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")


class ForwardCall(Wrapper):
    """Takes the tensors of `examples` by position, under their names."""

    def __init__(self, model: Any, options: Options) -> None:
        if options.train:
            _start_training(model)
        super().__init__(model, bool(options.train))
        inputs = _Inputs(model, self.accepted, options)
        self.examples, self.notes = tuple(inputs.tensors.values()), (*notes_on(model), *inputs.notes())
        self.tokens = max((x.shape[-1] for name, x in inputs.tensors.items() if name.endswith("input_ids")), default=0)
        names, gives_loss = list(inputs.tensors), bool(options.train and not options.loss)

        def forward(*tensors: torch.Tensor) -> Any:
            # Without a cache, a decoder would search its positions for packed sequences, and hide its causal mask.
            result = self.call({"use_cache": is_causal(model)}, **dict(zip(names, tensors)))
            return {"loss": result.loss} if gives_loss else dict(result)

        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward

    def stop_dropout(self) -> None:
        for module in self.model_itself.modules():
            module.training &= isinstance(module, _BatchNorm)
        self.notes += ("Any dropout is off, so that values can be compared.",) * self.training


def _start_training(model: Any) -> None:
    for module in model.train().modules():
        if hasattr(module, "layerdrop"):  # It would draw a number to decide in Python whether to skip each layer.
            module.training = False
    if getattr(model, "loss_type", "") is None:  # Or GPT-2 logs that it takes this default.
        model.loss_type = "ForCausalLM"


class _Inputs:
    """Seeded examples, so that `dojoc check` has valid ones."""

    def __init__(self, model: Any, accepted: Sequence[str], options: Options) -> None:
        self._model, self._config, self._options = model, model.config, options
        self._random = torch.Generator().manual_seed(0)
        self._dims: dict[str, int] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        usual = [name for name in self._usual() if name in accepted]
        check_names(options.shapes, accepted, "input")
        labels = self._label_names(accepted) if options.train and not options.loss else []
        for name in dict.fromkeys([*usual, *(name for name in options.shapes if name not in labels), *labels]):
            self.tensors[name] = self._example(name, options.shapes.get(name) or self._shape(name))
        check_names(options.dims, self._dims, "dimension")

    def notes(self) -> list[str]:
        assumed = [f"--dim {name}={length}" for name, length in self._dims.items() if name not in self._options.dims]
        return [f"Its inputs are taken to have {' '.join(assumed)}."] if assumed else []

    def _usual(self) -> list[str]:
        config, main = self._config, self._model.main_input_name
        names = [main] if isinstance(main, str) else list(main)
        if is_causal(self._model):
            return ["input_ids"]
        if hasattr(config, "text_config") and hasattr(config, "vision_config"):
            names = ["input_ids"] if self._model.can_generate() else ["input_ids", "pixel_values"]
        if "input_ids" in names and not hasattr(config, "vision_config"):
            names += ["attention_mask", *["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)]
        return names + ["decoder_input_ids"] * (config.is_encoder_decoder and self._model.can_generate())

    def _label_names(self, accepted: Sequence[str]) -> list[str]:
        if not (names := [name for name in ("labels", "start_positions", "end_positions") if name in accepted]):
            raise ModelError(
                f"a {type(self._model).__name__} has no loss of its own: add --loss, or name a class with a head, "
                "as in --arg architectures=BertForMaskedLM"
            )
        return names

    def _dim(self, name: str, default: int) -> int:
        if (length := self._dims.setdefault(name, self._options.dims.get(name, default))) < 1:
            raise ModelError(f"--dim {name} must be at least 1")
        return length

    def _shape(self, name: str) -> tuple[int, ...]:
        config, earlier = self._config, {key: tuple(x.shape) for key, x in self.tensors.items()}
        batch = next(iter(earlier.values()))[0] if earlier else self._dim("batch", 1)
        match name:
            case "input_ids":
                return batch, self._dim("sequence", min(_TOKENS, most_positions(config) or _TOKENS))
            case "attention_mask" | "token_type_ids":
                return earlier["input_ids"]
            case "decoder_input_ids":
                return batch, self._dim("decoder_sequence", earlier.get("input_ids", (0, _TOKENS))[1])
            case "pixel_values":
                vision = getattr(config, "vision_config", config)
                size = getattr(vision, "image_size", None) or _PIXELS
                height, width = size if isinstance(size, Sequence) else (size, size)
                return batch, getattr(vision, "num_channels", 3), self._dim("height", height), self._dim("width", width)
            case "input_features" if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
                return batch, config.num_mel_bins, self._dim("sequence", 2 * config.max_source_positions)
            case "input_values":
                return batch, self._dim("sequence", _AUDIO_SAMPLES)
            case "start_positions" | "end_positions":
                return (batch,)
            case "labels" if self._classifies():
                return (batch, config.num_labels) if config.problem_type == "multi_label_classification" else (batch,)
            case "labels" if tokens := earlier.get("decoder_input_ids") or earlier.get("input_ids"):
                return tokens
        raise ModelError(f"the config does not give the shape of the input {name}: add --shape {name}=...")

    def _classifies(self) -> bool:
        return type(self._model).__name__.endswith(_ONE_LABEL_EACH)

    def _example(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        config, integers = self._config, self._integer_limits()
        if name == "labels" and self._classifies():  # Or `forward` would write its guess into the config.
            guess = "regression" if config.num_labels == 1 else "single_label_classification"
            config.problem_type = getattr(config, "problem_type", None) or guess
            if config.problem_type != "single_label_classification":
                return torch.rand(shape, generator=self._random, dtype=self._model.dtype)
        if name.endswith("mask"):
            return torch.ones(shape, dtype=torch.int64)
        if name in integers or name.endswith("_ids"):
            return torch.randint(integers.get(name, 1), shape, generator=self._random)
        return torch.randn(shape, generator=self._random, dtype=self._model.dtype)

    def _integer_limits(self) -> Mapping[str, int]:
        vocabulary = getattr(self._config.get_text_config(), "vocab_size", 1)
        has_classes = self._classifies() or type(self._model).__name__.endswith("ForTokenClassification")
        return {
            **dict.fromkeys(("input_ids", "decoder_input_ids"), vocabulary),
            **dict.fromkeys(("start_positions", "end_positions"), 1),
            "labels": self._config.num_labels if has_classes else vocabulary,
        }
