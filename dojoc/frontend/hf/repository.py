"""Reads a model's config, weights and tokenizer, from the Hub or from disk, and says why when it cannot."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import errors
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from dojoc.frontend.torch.deferred import build_without_weights
from dojoc.frontend.torch.threads import tracing_alone
from dojoc.model_names import HUB_PREFIX
from dojoc.progress import progress
from dojort.errors import ModelError
from dojort.files import read_text
from dojort.messages import abridged, cause, suggestion

_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
_LOCAL_COPY = "or give a folder or a config.json of your own"
# A config could name a kernel on the Hub with these, which transformers would download and run.
_KERNEL_KEYS = ("attn_implementation", "experts_implementation")


@dataclass(frozen=True)
class Repository:
    name: str  # As the user wrote it
    location: str  # A repository's id, or a folder
    revision: str | None
    config: Any
    has_weights: bool

    @staticmethod
    def open(name: str, changes: Mapping[str, Any]) -> Repository:
        """Reads only the config, in which it makes the `changes`."""
        if name.startswith(HUB_PREFIX):
            location, _, revision = name.removeprefix(HUB_PREFIX).strip().partition("@")
            path = _downloaded_config(name, location, revision or None)
            return Repository(name, location, revision or None, _config(name, path, changes), True)
        given = Path(name).expanduser()
        path = given / "config.json" if given.is_dir() else given
        if not path.is_file():
            raise ModelError(
                f"{name} is a folder without a config.json: give a model's file, or what save_pretrained wrote"
                if given.is_dir()
                else f"{name}: no such file"
            )
        has_weights = given.is_dir() and any(any(given.glob(pattern)) for pattern in _WEIGHT_FILES)
        return Repository(name, str(path.parent), None, _config(name, path, changes), has_weights)

    @tracing_alone()  # Building a model changes PyTorch's default type.
    def load(self, architecture: Any, weights: bool, dtype: torch.dtype | None) -> Any:
        """In eval mode, and by default in the type that it was saved in."""
        with _quiet():
            if weights and self.has_weights:
                return self._with_weights(architecture, dtype)
            build = partial(architecture._from_config, self.config, dtype=dtype or self.config.dtype)
            try:
                return build_without_weights(build).eval()
            except Exception as error:
                raise ModelError(f"{self.name} does not describe a {architecture.__name__}: {cause(error)}") from error

    def tokenizer(self) -> Any:
        advice = "Save one beside it, or give --prompt-tokens N to time it only"
        try:
            with _quiet():
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    self.location, revision=self.revision, trust_remote_code=False
                )
        except Exception as error:
            raise ModelError(f"{self.name} has no tokenizer that can be read ({cause(error)}). {advice}") from error
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers makes up when there are no files
            raise ModelError(f"{self.name} has no tokenizer. {advice}")
        return tokenizer

    def _with_weights(self, architecture: Any, dtype: torch.dtype | None) -> Any:
        advice = "Add --no-weights to time it only"
        if method := quantization_method(self.config):
            raise ModelError(
                f"the weights of {self.name} are quantised by {method}, whose kernels dojoc does not run. "
                f"{advice}, or give the model that they were made from"
            )
        progress.info(f"reading the weights of {self.name}")
        try:
            model, found = architecture.from_pretrained(
                self.location,
                config=self.config,
                revision=self.revision,
                dtype=dtype or "auto",
                trust_remote_code=False,
                weights_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except Exception as error:
            raise ModelError(f"cannot read the weights of {self.name}: {cause(error)}\n{advice}.") from error
        # transformers would fill them with random numbers.
        if lacking := sorted({*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}):
            raise ModelError(
                f"{self.name} has no weights of the right shape for {abridged(lacking, 3)}, "
                f"which a {architecture.__name__} of its config needs. {advice}"
            )
        return model


def quantization_method(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    return str(settings.get("quant_method", "bitsandbytes")) if isinstance(settings, dict) else None


def _downloaded_config(name: str, repository: str, revision: str | None) -> Path:
    try:
        with _quiet():
            return Path(huggingface_hub.hf_hub_download(repository, "config.json", revision=revision))
    except errors.HFValidationError:
        problem = "is not the name of a repository: write hf:ORG/NAME, as in hf:HuggingFaceTB/SmolLM2-135M-Instruct"
    except errors.GatedRepoError:
        problem = (
            f"is gated: accept its terms at https://huggingface.co/{repository} and log in with `hf auth login` "
            f"or HF_TOKEN, {_LOCAL_COPY}"
        )
    except errors.RepositoryNotFoundError:
        problem = (
            "was not found on the Hugging Face Hub: check its spelling, "
            "and if it is private log in with `hf auth login` or HF_TOKEN"
        )
    except errors.RevisionNotFoundError:
        problem = f"was not found: the repository has no branch, tag or commit {revision!r}"
    except errors.RemoteEntryNotFoundError:
        problem = "was not found, or has no config.json: check its spelling, and that it is a model for transformers"
    except OSError as error:
        problem = f"{_why_not_downloaded(error)}, {_LOCAL_COPY}"
    raise ModelError(f"{name} {problem}")


def _why_not_downloaded(error: OSError) -> str:
    reason = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    if huggingface_hub.is_offline_mode():
        return "is not in the local cache, and offline mode forbids the network: unset HF_HUB_OFFLINE"
    if not isinstance(reason, errors.HfHubHTTPError):
        return f"is not in the local cache, and the Hub cannot be reached ({cause(reason)}): check the network"
    if (status := reason.response.status_code) in (401, 403):
        return (
            f"was refused by the Hub (HTTP {status}), so it is gated, private or missing: check its spelling, "
            "log in with `hf auth login` or HF_TOKEN"
        )
    if status == 404:
        return "was not found on the Hugging Face Hub: check its spelling"
    return f"is not in the local cache, and the Hub answers HTTP {status}: try again later"


def _config(name: str, path: Path, changes: Mapping[str, Any]) -> Any:
    try:
        fields = json.loads(read_text(path, ModelError), object_hook=_without_kernels)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"the config of {name} is not JSON: {error}") from None
    if not isinstance(fields, dict) or not isinstance(kind := fields.get("model_type"), str):
        raise ModelError(f"{name} is not the config of a model for transformers: it has no model_type")
    if kind not in CONFIG_MAPPING_NAMES:
        if "auto_map" in fields:
            raise needs_remote_code(name, kind)
        raise ModelError(
            f"{name} is of the unknown architecture {kind!r}{suggestion(kind, CONFIG_MAPPING_NAMES)}. "
            f"This is transformers {transformers.__version__}; a later one may know it"
        )
    config_class = transformers.CONFIG_MAPPING[kind]
    try:
        with _quiet():
            fields = config_class._decode_special_floats(fields)
            known = {*fields, *config_class.from_dict(dict(fields)).to_dict(), "architectures"} if changes else ()
            changed = {config_class.attribute_map.get(key, key): value for key, value in changes.items()}
            if unknown := [key for key in changed if key not in known or key.strip("_").startswith(_KERNEL_KEYS)]:
                raise ModelError(f"the config of {name} has no field {unknown[0]!r}{suggestion(unknown[0], known)}")
            return config_class.from_dict(_with_changes(fields, changed))
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"the config of {name} is not valid: {' '.join(str(error).split())}") from error


def _with_changes(fields: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lists with an entry for each layer follow a change of depth."""
    depth, old = changes.get("num_hidden_layers"), fields.get("num_hidden_layers")
    by_layer = {key: value for key, value in fields.items() if "layer" in key and isinstance(value, list)}
    resized = {key: (each * depth)[:depth] for key, each in by_layer.items() if depth and len(each) == old}
    return fields | resized | dict(changes)


def _without_kernels(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if not key.strip("_").startswith(_KERNEL_KEYS)}


def needs_remote_code(name: str, architecture: str) -> ModelError:
    return ModelError(
        f"{name} needs remote code: its architecture {architecture!r} is defined in the repository, and dojoc never "
        "runs a repository's code. If you trust it, load it with trust_remote_code=True in a FILE.py:FUNCTION"
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """Its advice is for those who call transformers themselves, and its bars would break into the status line."""
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if has_bars and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars and not logging.is_progress_bar_enabled():
            logging.enable_progress_bar()
