"""The rules, a file per family of operators. Importing a file registers its rules."""

from dojoc.frontend.torch.rules import (  # noqa: F401
    activation,
    attention,
    backward,
    complex_numbers,
    contraction,
    convolution,
    creation,
    elementwise,
    embedding,
    indexing,
    loss,
    movement,
    normalization,
    pooling,
    random,
    recurrent,
    reduction,
    resampling,
    transformer,
)
