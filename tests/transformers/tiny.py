"""A tiny random model of any causal architecture, or of a few others."""

import contextlib

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
ARCHITECTURES = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
OTHERS = {
    **{x.lower(): f"{x}ForMaskedLM" for x in ("Bert", "Roberta", "ModernBert")},
    **{x.lower(): f"{x}ForConditionalGeneration" for x in ("T5", "Bart", "Whisper")},
}
VOCABULARY = 131

SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    32: """
        hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim
        lru_width attention_hidden_size embedding_dim input_embedding_size output_embedding_size""",
    48: """
        intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim
        ffn_hidden_size d_inner intermediate_size_mlp dense_intermediate_size""",
    16: """
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size kv_lora_rank q_lora_rank head_dim hidden_size_per_layer_input""",
    8: "rotary_dim num_mel_bins max_source_positions",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: """
        num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads
        encoder_attention_heads num_experts_per_tok moe_k moe_topk""",
    1: "n_group topk_group bos_token_id eos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
}  # fmt: skip
LAYERS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers".split()


def _shrunk(config, layers):
    """The arguments that make this default configuration small."""
    defaults = config.to_dict()
    small = {
        name: size for size, names in SIZES.items() for name in names.split() if name in defaults
    }
    small |= {name: layers for name in LAYERS if name in defaults}
    if "qk_rope_head_dim" in defaults:
        small.pop("head_dim", None)
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name), transformers.PretrainedConfig):
            small[name] = type(part)(**_shrunk(part, layers))
    return small | ({"decoder_start_token_id": 1} if config.model_type == "t5" else {})


def tiny(kind, name=None, **changes):
    """None if it cannot be built small, or does not train then."""
    model_class = getattr(transformers, name or ARCHITECTURES[kind])
    for layers in (2, 6):
        with contextlib.suppress(Exception):
            config_class = model_class.config_class
            config = config_class(**_shrunk(config_class(), layers) | changes)
            with torch.device("meta"):
                if sum(x.numel() for x in model_class(config).parameters()) > 2e7:
                    return None
            torch.manual_seed(0)
            model = model_class(config).train()
            with (
                torch.no_grad()
            ):  # logits that are far from uniform, so that a scale or a cap shows
                model.get_output_embeddings().weight.normal_(0, 1)
            if step(model)[0].loss.isfinite():
                return model
    return None


def batch():
    tokens = torch.randint(3, 100, (2, 8), generator=torch.Generator().manual_seed(1))
    labels = tokens.flip(0)  # or a model that does not shift them would find them too easy
    return {"input_ids": tokens, "labels": labels.masked_fill(labels % 3 == 0, -100)}


def step(model, **keywords):
    """The output, and all gradients as one vector."""
    model.zero_grad()
    torch.manual_seed(0)
    inputs = batch()
    if model.config.model_type == "whisper" and model.config.is_encoder_decoder:
        inputs = {"input_features": torch.randn(2, 8, 16), "labels": inputs["labels"]}
    output = model(**inputs | keywords)
    output[0].backward()
    return output, torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])
