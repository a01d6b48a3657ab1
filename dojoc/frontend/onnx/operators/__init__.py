"""Converters, one module per family. Importing this package registers them all."""

from dojoc.frontend.onnx.operators import (  # noqa: F401
    activation,
    arithmetic,
    control,
    creation,
    fused,
    fused_attention,
    fused_quantized,
    indexing,
    linear,
    normalization,
    pooling,
    quantization,
    random,
    recurrent,
    reduction,
    resize,
    sampling,
    sequence,
    shape,
    signal,
)
