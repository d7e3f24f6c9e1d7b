"""Tiny models of any architecture, batches for them, and the result of one step."""

import re
from typing import Any, NamedTuple

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PretrainedConfig

VOCAB = 97
WIDTH = 32
LAYERS = 2
MOST_PARAMETERS = 20_000_000

# A config's integer whose name matches gets this value. The first match counts.
SIZES = {
    r".*vocab_size.*|.*_vocab": VOCAB,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_(size|dim)": WIDTH,
    r"(word_embed_proj_dim|lru_width|attention_hidden_size|(in|out)put_embedding_size)": WIDTH,
    r".*(intermediate|ffn|feed_forward).*_(size|dim)(_mlp)?|d_ff|dff|dim_ff|n_inner|d_inner": 48,
    r"num_(hidden_|encoder_|decoder_)?layers|n_layers?|(en|de)coder_layers": LAYERS,
    r"num_blocks|depth": LAYERS,
    r".*(num|n)_(.*_)?heads?(_kv)?|.*_attention_heads": 2,
    r"qk_head_dim": 32,
    r"(.*_)?head_dim|d_head|dim_head|.*head_size|kv_channels": 16,
    r".*lora_rank|.*(state_size|d_state|chunk_size)|rotary_dim|.*_per_layer_input": 8,
    r".*experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k": 2,
    r"(moe_)?(num|n)_(local_|routed_|zero_)?experts|zero_expert_num": 4,
    r"(mamba_)?n_groups?|num_expert_group|topk_group|first_k_dense_replace": 1,
    r"adapter_(in|out)_dim|adapter_input_size": WIDTH,
    r"(out|downsample)_hidden_size|hidden_size_global": WIDTH,
    r"encoder_hash_byte_group_vocab|num_position_embeddings": 16,
    r"num_kv_shared_layers": 0,
    r"num_mel_bins|input_feat_per_channel|max_source_positions": 16,
    r"max_position_embeddings|n_positions|max_seq_len": 64,
}
SCALES = r".*(logit.*(scal|cap|multiplier)|lm_head_multiplier|z_loss_coef).*"

# What an architecture needs beyond that, to be consistent at this size.
_EXPERTS = {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2}
_HYBRID = {"layers_block_type": ["hybrid", "hybrid"], "attention_hidden_size": 2 * WIDTH}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
EXTRAS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": None}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dots3_note_text": {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2},
    "dots1": _EXPERTS,
    "flint": {"mlp_only_layers": [], "output_router_logits": False},
    "git": {
        "vision_config": {
            "hidden_size": WIDTH,
            "image_size": 16,
            "num_attention_heads": 2,
            "num_hidden_layers": 1,
        }
    },
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longformer": {"attention_window": 4},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER,
    "reformer": {
        "attn_layers": ["local", "local"],
        "axial_pos_embds": False,
        "local_attn_chunk_length": 4,
        # Its dropout draws a new seed from the system on every call.
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID | {"attention_head_dim": 32},
    "zamba2": _HYBRID,
    "zaya": {"num_experts_per_tok": 1},
}


class Step(NamedTuple):
    loss: torch.Tensor
    logits: Any
    gradients: dict[str, torch.Tensor]


def tiny_model(model_type="llama", unusual_scales=False, auto=AutoModelForCausalLM, **settings):
    """In training mode. The weights are large enough for a wrong scale or cap to show."""
    options = _shrunk(CONFIG_MAPPING[model_type](), unusual_scales)
    if auto is not AutoModelForCausalLM:
        options.pop("is_decoder", None)
    config = CONFIG_MAPPING[model_type](**options | settings)
    with torch.device("meta"):
        size = sum(p.numel() for p in auto.from_config(config).parameters())
    assert size < MOST_PARAMETERS, f"{size} parameters"
    torch.manual_seed(0)
    model = auto.from_config(config).float()
    if isinstance(head := model.get_output_embeddings(), torch.nn.Linear):
        for parameter in head.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    return model.train()


def _shrunk(config, unusual_scales):
    options = {}
    for name, value in vars(config).items():
        if isinstance(value, PretrainedConfig):
            options[name] = {"model_type": value.model_type, **_shrunk(value, unusual_scales)}
        elif name in ("is_decoder", "output_router_logits"):
            options[name] = True
        elif unusual_scales and re.fullmatch(SCALES, name):
            options[name] = 1.7
        elif name.endswith("_token_id") and isinstance(value, (int, list)):
            options[name] = 1
        elif type(value) is int and value > 0:
            sizes = [size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)]
            options.update({name: sizes[0]} if sizes else {})
        elif "layer" in name and isinstance(value, list) and value and isinstance(value[0], str):
            options[name] = (list(dict.fromkeys(value)) * LAYERS)[:LAYERS]
    if config.is_encoder_decoder:
        options |= {"decoder_start_token_id": 1, "pad_token_id": 1}
    return options | EXTRAS.get(config.model_type, {})


def batch(rows=2, length=12, seed=0):
    """The first row ends in padding."""
    ids = torch.randint(3, VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def step(model, inputs):
    model.zero_grad()
    torch.manual_seed(0)  # for dropout
    output = model(**{"use_cache": False, **inputs})
    output.loss.backward()
    gradients = [(name, p.grad) for name, p in model.named_parameters() if p.grad is not None]
    gradients = [(name, gradient) for name, gradient in gradients if gradient.numel()]
    return Step(output.loss.detach(), output.logits, dict(gradients))


def assert_same_step(actual, expected, tolerance=2e-5):
    """Errors count against a gradient's largest entry. Some are zero but for rounding."""
    torch.testing.assert_close(actual.loss, expected.loss, rtol=tolerance, atol=0)
    largest = max(gradient.abs().max().item() for gradient in expected.gradients.values())
    assert largest > 0
    pairs = zip(actual.gradients.values(), expected.gradients.items(), strict=True)
    for gradient, (name, wanted) in pairs:
        scale = max(wanted.abs().max().item(), largest / 100)
        error = (gradient - wanted).abs().max().item()
        assert error <= tolerance * scale, f"{name} is off by {error / scale:.1e}"
