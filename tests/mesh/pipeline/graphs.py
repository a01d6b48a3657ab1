"""The tiny models as fused, legal graphs."""

from functools import cache

import torch

from dojoc.frontend.torch import import_torch
from dojoc.passes.fuse import fuse
from dojoc.passes.legalize import legalize
from dojoc.passes.precision import to_bf16
from dojoc.passes.simplify import simplify
from dojoc.passes.training import training_step
from dojort.machine.load import load_machine
from models import MODELS

DIE = load_machine("dojo-d1", {})


@cache
def model_graph(name, train=None, bf16=False, batch=4, size="tiny", **keywords):
    """The graph and its feeds."""
    torch.manual_seed(0)
    module, inputs = MODELS[name](size=size, batch=batch, loss=bool(train), **keywords)
    graph = simplify(import_torch(module, inputs, for_training=bool(train)))
    feeds = {value.name: x.numpy() for value, x in zip(graph.inputs, inputs) if not x.is_meta}
    if train:
        graph = simplify(training_step(graph, train, lr=0.05 if train == "sgd" else None))
    graph = fuse(graph, DIE.cores, DIE.core.sram)
    return legalize(to_bf16(graph) if bf16 else graph), feeds
