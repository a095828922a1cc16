"""A tiny random model of any causal language model's type, shrunk from its default configuration."""

import copy
import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 128
LAYERS = 4
MOST_PARAMETERS = 30_000_000

# A setting that a configuration has, and that is larger, falls to this. Windows are shorter than the prompts.
_NAMES_BY_SIZE = {
    1: "n_group topk_group num_expert_group n_groups mamba_n_groups",
    2: """num_key_value_heads num_kv_heads num_query_groups swa_num_key_value_heads linear_num_key_heads
        o_groups num_experts_per_tok num_experts_per_token moe_topk moe_k zero_expert_num max_window_layers
        num_kv_shared_layers num_codebooks heads_per_ngram split_ngram_parts index_topk_blocks depth
        conf_num_hidden_layers num_blocks num_global_layers n_input_layers n_output_layers n_recurrent_layers
        num_layers_per_stack index_num_sink_tokens num_quantizers""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        swa_num_attention_heads conf_num_attention_heads linear_num_heads linear_num_value_heads index_n_heads
        index_num_heads indexer_n_heads n_routed_experts num_experts num_local_experts moe_num_experts
        index_block_size index_compression index_num_local_tokens mamba_dt_rank time_step_rank
        num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_encoder_layers
        num_decoder_layers""",
    8: """sliding_window sliding_window_size attention_chunk_size attention_window_size window_size
        local_attention local_attention_window_len keep_window_size index_topk indexer_budget chunk_size
        mamba_chunk_size state_size ssm_state_size mamba_d_state mamba_n_heads mamba_num_heads
        qk_rope_head_dim qk_nope_head_dim rotary_dim laurel_rank adapter_rank hc_lowrank loop_gate_rank
        block_multiple_of num_filters ffn_round_up_to_multiple_of make_ngram_vocab_size_divisible_by""",
    16: """head_dim d_head dim_head d_kv kv_channels v_head_dim qk_head_dim swa_head_dim global_head_dim
        attention_head_size linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim
        indexer_head_dim mamba_d_head mamba_head_dim query_pre_attn_scalar hidden_size_per_layer_input
        num_centroids num_position_embeddings""",
    32: """kv_lora_rank q_lora_rank o_lora_rank moe_intermediate_size expert_ffn_hidden_size
        router_hidden_size shared_expert_intermediate_size shared_experts_intermediate_size
        shared_intermediate_size moe_shared_expert_intermediate_size base_channels codebook_dim
        vector_quantization_hidden_dimension""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size lru_width
        output_embedding_size word_embed_proj_dim attention_hidden_size hidden_size_global
        backbone_hidden_size out_hidden_size ple_embed_dim pronunciation_embed_dim shape_embed_dim
        prompt_mid_dim input_size projector_input_dim projector_output_dim vision_output_dim adapter_in_dim
        adapter_out_dim adapter_input_size downsample_hidden_size depthwise_separable_out_channel
        ext_pw_out_channel nemo_conv_channels codebook_size upsample_groups""",
    96: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim d_ff dff dim_ff
        d_inner mlp_dim feed_forward_size""",
    VOCABULARY: """vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input
        audio_vocab_size ngram_vocab_size_base encoder_hash_byte_group_vocab mamba_d_ssm""",
    512: "max_position_embeddings n_positions n_ctx max_seq_len original_max_position_embeddings",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}

# What those rules get wrong, by the type of a configuration or of one inside it.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
_ASSISTANT = {
    "backbone_hidden_size": 32,
    "text_config": {
        **{
            name: SIZES[name] for name in ("vocab_size", "hidden_size", "intermediate_size", "sliding_window")
        },
        **{
            name: SIZES[name]
            for name in ("num_attention_heads", "num_key_value_heads", "head_dim", "global_head_dim")
        },
        **{
            "num_hidden_layers": 2,
            "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        **{"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
    },
}
SETTINGS = {
    "blenderbot": {"encoder_layers": LAYERS, "decoder_layers": LAYERS, "max_position_embeddings": 512},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
        }
    },
    "cpmant": {"init_std": 0.05},
    "ctrl": {"n_positions": 512},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dots3_note_text": {"swa_kv_lora_rank": 32, "swa_q_lora_rank": 32},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": _EXPERTS,
    "gemma4_assistant": _ASSISTANT,
    "gemma4_unified_assistant": _ASSISTANT,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1},
    "kolibri1_1": {"index_num_heads": 2, "layer_types": ["sliding_attention", "indexed_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 4},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "musicgen_decoder": {"num_codebooks": 1, "pad_token_id": 2},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
}
# These causal models are one part of what their type's configuration describes.
_ONLY_A_PART = {"musicgen": "decoder", "musicgen_melody": "decoder"}


def tiny_config(model_type, **settings):
    kind = transformers.CONFIG_MAPPING[model_type]
    if model_type in _ONLY_A_PART:
        kind = kind.sub_configs[_ONLY_A_PART[model_type]]
    return kind(**_settings(kind) | settings)


def tiny_model(config, implementation=None):
    config = copy.deepcopy(config)  # a model writes its implementation there
    with torch.device("meta"):
        count = sum(each.numel() for each in _from_config(config, implementation).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = _from_config(config, implementation).eval().requires_grad_(False)
    for parameter in model.parameters():
        if (
            parameter.is_floating_point()
        ):  # norms start as the identity and some gates as 0, which hides mistakes
            parameter.add_(torch.randn_like(parameter) * 0.05)
    if config.model_type.endswith("_assistant"):
        model.register_forward_pre_hook(_stand_in_for_a_backbone, with_kwargs=True)
    if config.model_type.startswith("musicgen"):
        model.generation_config.update(num_return_sequences=1, max_length=64, decoder_start_token_id=2)
    return model


def _stand_in_for_a_backbone(model, args, options):
    """A drafting model takes another model's hidden states, keys and values in place of tokens."""
    states = model.get_input_embeddings()(options["input_ids"]) * 10
    heads = states.unflatten(-1, (2, SIZES["num_key_value_heads"], -1)).permute(2, 0, 3, 1, 4)
    shared = dict.fromkeys(["sliding_attention", "full_attention"], tuple(heads))
    return args, options | {"inputs_embeds": states, "shared_kv_states": shared}


def _from_config(config, implementation):
    options = {"dtype": torch.float32} | ({"attn_implementation": implementation} if implementation else {})
    whole = config.model_type.removesuffix("_decoder")
    if whole in _ONLY_A_PART:
        return getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[whole])._from_config(config, **options)
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def _settings(kind, default=None):
    try:
        default = default or kind()
    except Exception:  # it has no default, so SETTINGS must say everything
        return dict(SETTINGS.get(kind.model_type, {}))
    fields = {field.name: field.default for field in dataclasses.fields(kind)}
    layers = vars(default).get("num_hidden_layers") or vars(default).get("num_layers")
    settings = {}
    for name, declared in fields.items():
        value = vars(default).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _settings(type(value), value)
            settings[name] |= {"model_type": value.model_type} if value.model_type else {}
        elif isinstance(value, list | tuple) and len(value) == layers > LAYERS:
            settings[name] = [_shrunk(name, each) for each in _varied(value)]
        elif name == "is_decoder":
            settings[name] = True
        elif _shrunk(name, value) != value:
            settings[name] = _shrunk(name, value)
        elif name in ("num_key_value_heads", "head_dim") and declared is None and value is None:
            settings[name] = SIZES[name]
    if "kv_lora_rank" in settings:  # latent attention has no groups, and its `head_dim` is what turns
        settings["num_key_value_heads"] = SIZES["num_attention_heads"]
        settings.pop("head_dim", None)
    return settings | SETTINGS.get(kind.model_type, {})


def _shrunk(name, value):
    if name.endswith(("token_id", "pad_index")) and value is not None:
        return (
            value
            if isinstance(value, int) and value < 3
            else 2
            if name[:3] in ("pad", "bos", "eos")
            else value
        )
    if type(value) is float and (name.endswith(("drop", "jitter_noise")) or "dropout" in name):
        return 0.0
    return min(value, SIZES[name]) if type(value) is int and name in SIZES else value


def _varied(per_layer):
    """A few layers' worth, with each kind that there is."""
    kinds = list(dict.fromkeys(per_layer))
    return (kinds * LAYERS)[:LAYERS]
