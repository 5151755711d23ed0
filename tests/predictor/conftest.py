"""Small random models of every family that the formula knows, and random jobs for them."""

import pytest

from cumulus_predictor.kinds.workload import Workload

LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "granite", "phi3", "gemma", "gemma2", "gemma3_text")
FAMILIES = (
    *LLAMA_LIKE,
    *("mixtral", "qwen3_moe", "phi", "gpt2", "gpt_bigcode", "gpt_neox", "falcon", "opt", "biogpt"),
    *("bert", "roberta", "distilbert", "t5", "vit", "unet", "unet-xl", "sd3", "flux"),
)


def transformer_config(family, choose):
    hidden, layers, heads = choose([512, 1024]), choose([2, 3]), 8
    inner, vocabulary = hidden * choose([3, 4]), choose([4000, 32000])
    config = {"model_type": family, "vocab_size": vocabulary, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if family in ("gpt2", "gpt_bigcode"):
        return config | {"n_embd": hidden, "n_layer": layers, "n_head": heads, "n_positions": 1024}
    if family == "distilbert":
        sizes = {"dim": hidden, "n_layers": layers, "n_heads": heads, "hidden_dim": inner}
        return config | sizes | {"max_position_embeddings": 1024}
    if family == "t5":
        sizes = {"d_model": hidden, "num_layers": layers, "num_heads": heads, "d_ff": inner}
        return config | sizes | {"feed_forward_proj": choose(["relu", "gated-gelu"])}
    config |= {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads}
    config |= {"ffn_dim" if family == "opt" else "intermediate_size": inner, "max_position_embeddings": 1100}
    if family == "vit":
        del config["vocab_size"]
        return config | {"image_size": 224, "patch_size": choose([8, 16])}
    if family in (*LLAMA_LIKE, "mixtral", "qwen3_moe"):
        config |= {"num_key_value_heads": choose([2, 8]), "tie_word_embeddings": choose([True, False])}
    if family in ("mixtral", "qwen3_moe"):
        config |= {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": hidden}
    return config


def diffusion_config(family, choose):
    if family == "sd3":
        sizes = {"num_layers": 3, "num_attention_heads": 8, "caption_projection_dim": 512, "pos_embed_max_size": 64}
        denoiser = {"_class_name": "SD3Transformer2DModel", **sizes, "qk_norm": choose([None, "rms_norm"])}
    elif family == "flux":
        sizes = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 4}
        denoiser = {"_class_name": "FluxTransformer2DModel", **sizes, "guidance_embeds": choose([True, False])}
    else:
        denoiser = {
            "_class_name": "UNet2DConditionModel",
            "block_out_channels": [128, 256],
            "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
            "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
            "layers_per_block": 1,
            "cross_attention_dim": 256,
        }
    if family == "unet-xl":
        denoiser |= {"addition_embed_type": "text_time", "addition_time_embed_dim": 32, "use_linear_projection": True}
        denoiser |= {"projection_class_embeddings_input_dim": 448, "transformer_layers_per_block": [2, 1]}
    vae = {
        "_class_name": "AutoencoderKL",
        "block_out_channels": [32, 64, 64, 64],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "latent_channels": 4 if "unet" in family else 16,
    }
    clip = {"model_type": "clip_text_model", "architectures": ["CLIPTextModel"], "vocab_size": 8000}
    clip |= {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 1024}
    return {"denoiser": denoiser, "vae": vae, "text_encoder": clip}


def random_workload(family, generator):
    choose = generator.choice
    values = {
        "batch_size": choose([1, 2, 4, 8]),
        "precision": choose(["32-true", "bf16-true", "16-true", "bf16-mixed", "16-mixed"]),
        "optimizer": choose(["adamw", "adamw", "sgd", "sgd-momentum", "adamw-8bit", "lion"]),
        "optimizer_implementation": choose(["foreach", "fused"]),
        "gradient_checkpointing": choose([True, False]),
        "gradient_accumulation": choose([1, 1, 2]),
        "keeps_gradients": choose([False, False, True]),
        "lora_rank": choose([0, 16]),
    }
    if family in ("unet", "unet-xl", "sd3", "flux"):
        values |= {"config": diffusion_config(family, choose), "image_size": choose([256, 512]), "ema": choose([0, 1])}
        values |= {"text_encoder": choose(["cached", "resident", "trained"]), "vae": choose(["cached", "resident"])}
    else:
        values |= {"config": transformer_config(family, choose), "sequence_length": choose([256, 512, 1024])}
        values |= {"attention": choose(["eager", "sdpa"]), "drops_outputs": choose([True, False])}
        if values["lora_rank"]:
            values |= {"lora_targets": choose(["q_proj v_proj", "all-linear"]), "lora_dropout": choose([True, False])}
            if values["precision"].endswith("16-true"):
                values["quantization"] = choose(["none", "nf4", "int8"])
    return Workload.from_dict(values)


@pytest.fixture(scope="session")
def random_workloads():
    def draw(generator, rounds):
        return [(family, random_workload(family, generator)) for _ in range(rounds) for family in FAMILIES]

    return draw
