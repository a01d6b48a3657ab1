"""Language models at tiny sizes, with random weights that are large enough for every token to matter."""

import torch
import transformers

SIZES = {"vocab_size": 61, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 4}
USUAL = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}
ALTERNATING = {"num_hidden_layers": 4, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
CHUNKED = {"moe_layers": [], "attention_chunk_size": 4, "intermediate_size_mlp": 8, "no_rope_layer_interval": 2}

FAMILIES = {
    "llama": USUAL,
    "qwen3": USUAL,
    "gemma3_text": USUAL | ALTERNATING,
    "mixtral": USUAL | EXPERTS,
    "qwen3_moe": USUAL | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "deepseek_v3": SIZES
    | LATENT
    | GROUPED
    | {"intermediate_size": 24, "moe_intermediate_size": 8, "num_key_value_heads": 4},
    "gpt_oss": USUAL | EXPERTS | ALTERNATING,
    "gpt2": SIZES | {"scale_attn_by_inverse_layer_idx": True},
    "mamba": {"vocab_size": 61, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "mistral": USUAL | {"sliding_window": 7},
    "gemma2": USUAL | ALTERNATING,
    "qwen2": USUAL,
    "phi3": USUAL,
    "phi": SIZES | {"intermediate_size": 24},
    "olmo2": USUAL,
    "gpt_neox": SIZES | {"intermediate_size": 24, "hidden_size": 32},
    "opt": SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "falcon": SIZES,
    "bloom": SIZES,
    "gptj": SIZES | {"rotary_dim": 2},
    "gpt_bigcode": SIZES,
    "cohere2": SIZES | ALTERNATING | {"intermediate_size": 24, "num_key_value_heads": 2},
    "smollm3": USUAL | {"no_rope_layer_interval": 2},
    "gpt_neo": SIZES | {"num_hidden_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 4},
    "llama4_text": USUAL | CHUNKED,
    "falcon_h1": USUAL | {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4},
    "lfm2": USUAL | {"layer_types": ["conv", "full_attention", "conv"]},
}


def config_of(family, **changes):
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    untied = {"tie_word_embeddings": False}  # Or a random model only repeats its last token.
    return transformers.AutoConfig.for_model(family, **tokens | untied | FAMILIES[family] | changes)


def build(family, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_of(family, **changes)).eval()
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and "A_log" not in name:
            torch.nn.init.normal_(weight, std=0.5)
    return model


def greedy(model, prompt, count):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()
