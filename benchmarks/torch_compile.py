"""Checks pretrained Hugging Face models under torch.compile against float64 eager PyTorch.

python -m benchmarks.torch_compile                             all of them; rewrites results/torch_compile.md
python -m benchmarks.torch_compile MODEL... [--target NAME]    only prints

Errors are fractions of the largest output, or of the largest gradient in the whole model. A model passes if both are
within 1e-3, or within three times the error of float32 eager PyTorch where that is more.
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Callable, Sequence

import torch
import transformers

import dojoc
from benchmarks import pages

MODELS = {
    "resnet": ("AutoModelForImageClassification", "microsoft/resnet-50"),
    "bert": ("AutoModelForMaskedLM", "google-bert/bert-base-uncased"),
    "gpt2": ("AutoModelForCausalLM", "openai-community/gpt2"),
    "vit": ("AutoModelForImageClassification", "google/vit-base-patch16-224"),
}
TARGET = "dojo-d1"
TOLERANCE, EAGER_FACTOR = 1e-3, 3
BATCH, TOKENS = 2, 64

Inputs = dict[str, torch.Tensor]


def example(model: transformers.PreTrainedModel) -> Inputs:
    torch.manual_seed(0)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(BATCH, 3, 224, 224), "labels": torch.randint(1000, (BATCH,))}
    tokens = torch.randint(1000, 20000, (BATCH, TOKENS))
    mask = torch.ones_like(tokens)
    mask[-1, TOKENS // 2 :] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def step(model: torch.nn.Module, call: Callable[..., object], inputs: Inputs) -> list[Sequence[torch.Tensor]]:
    """The outputs, and the gradients of the loss."""
    dtype = next(model.parameters()).dtype
    result = call(**{name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()})
    gradients = torch.autograd.grad(result.loss, list(model.parameters()), materialize_grads=True)
    return [[result.logits.detach(), result.loss.detach()], gradients]


def error(found: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> float:
    worst = torch.stack([(a.double() - b).abs().max() for a, b in zip(found, exact, strict=True)]).max()
    return float(worst / max(b.abs().max() for b in exact))


def check(name: str, target: str) -> tuple[list[str], bool]:
    """The model's row, and whether it passed."""
    kind, repository = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository).eval()
    model.loss_type = model.loss_type or "ForCausalLM"  # GPT-2 would log this default, which breaks the graph.
    inputs = example(model)
    double = copy.deepcopy(model).double()
    exact, eager = step(double, double, inputs), step(model, model, inputs)
    torch.compiler.reset()
    with dojoc.capture() as programs:  # One whole graph and no host fallback: PyTorch computes nothing.
        found = step(model, torch.compile(model, backend="dojoc", fullgraph=True, options={"target": target}), inputs)
    errors = [(error(ours, truth), error(theirs, truth)) for ours, theirs, truth in zip(found, eager, exact)]
    passed = len(programs) == 2 and all(ours <= max(TOLERANCE, EAGER_FACTOR * theirs) for ours, theirs in errors)
    return [repository, *(f"{ours:.1e} ({theirs:.1e})" for ours, theirs in errors)], passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"among {', '.join(MODELS)}; default: all")
    parser.add_argument("--target", default=TARGET)
    args = parser.parse_args()
    if unknown := set(args.models) - MODELS.keys():
        parser.error(f"unknown model {unknown.pop()!r}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = [check(name, args.target) for name in args.models or MODELS]
    print(text := pages.table(["Model", "Outputs", "Gradients"], (row for row, _ in results)))
    if failed := [row[0] for row, passed in results if not passed]:
        sys.exit(f"failed: {', '.join(failed)}")
    if not args.models and args.target == TARGET:
        pages.write_results("torch_compile", text)


if __name__ == "__main__":
    main()
