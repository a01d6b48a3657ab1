"""Whole architectures at tiny sizes with random weights, each as (module, inputs)."""

import torch
import transformers
from torch import nn

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}


class WithLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval()
        model.loss_type = model.loss_type or "ForCausalLM"  # GPT-2 would log this default, which breaks the graph.

    def forward(self, x, labels, mask=None):
        result = self.model(x, labels=labels, **({} if mask is None else {"attention_mask": mask}))
        return result.loss, result.logits


def text(model):
    tokens = torch.randint(30, (2, 6))
    return WithLoss(model), (tokens, tokens.flip(0), torch.tensor([[1] * 6, [1] * 4 + [0] * 2]))


def vision(model):
    return WithLoss(model), (torch.randn(2, 3, 16, 16), torch.tensor([0, 1]))


def build(name):
    torch.manual_seed(0)
    return ARCHITECTURES[name](transformers)


ARCHITECTURES = {
    "bert": lambda hf: text(hf.BertForMaskedLM(hf.BertConfig(vocab_size=30, **SIZES))),
    "gpt2": lambda hf: text(hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=30, n_embd=16, n_layer=1, n_head=2))),
    "llama": lambda hf: text(hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=30, num_key_value_heads=1, **SIZES))),
    "vit": lambda hf: vision(hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, **SIZES))),
    "resnet": lambda hf: vision(
        hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]))
    ),
    "lstm": lambda _: (nn.LSTM(4, 5, bidirectional=True), (torch.randn(3, 2, 4),)),
    "gru": lambda _: (nn.GRU(4, 5, batch_first=True), (torch.randn(2, 3, 4),)),
}
