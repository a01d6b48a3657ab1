"""Workloads in plain PyTorch. Each file stands alone, so that it can be named as `FILE.py:FUNCTION` or copied."""

from collections.abc import Callable

from torch import Tensor, nn

from models import autolabel, bert, dlrm, gpt, llama, mamba, mlp, moe, occupancy, resnet, unet

# Each takes the keywords `size` (one of which is "tiny"), `batch` and `loss`, and returns (module, example inputs).
MODELS: dict[str, Callable[..., tuple[nn.Module, tuple[Tensor, ...]]]] = {
    "mlp": mlp.mlp,
    "resnet": resnet.resnet,
    "bert": bert.bert,
    "gpt": gpt.gpt,
    "llama-prefill": llama.prefill,
    "llama-decode": llama.decode,
    "mamba": mamba.mamba,
    "moe": moe.moe,
    "dlrm": dlrm.dlrm,
    "unet": unet.unet,
    "occupancy": occupancy.occupancy,
    "autolabel": autolabel.autolabel,
}
