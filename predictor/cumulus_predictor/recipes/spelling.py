"""How each tool's config spells a change to the workload."""

from collections.abc import Mapping
from typing import Any

from cumulus_predictor.recipes.invocation import AXOLOTL, LLAMA_FACTORY, TRL

_ANY = object()
"""In a rule, it matches every value. In its keys, it stands for that value."""

_Rules = dict[tuple[str, object], dict[str, object]]

_TRAINER: _Rules = {
    ("batch_size", _ANY): {"per_device_train_batch_size": _ANY},
    ("gradient_accumulation", _ANY): {"gradient_accumulation_steps": _ANY},
    ("gradient_checkpointing", True): {"gradient_checkpointing": True},
    ("optimizer_implementation", "fused"): {"optim": "adamw_torch_fused"},
    ("optimizer", "adamw-8bit"): {"optim": "adamw_bnb_8bit"},
    ("attention", "sdpa"): {"attn_implementation": "sdpa"},
}
_RULES: dict[str, _Rules] = {
    AXOLOTL: {
        **_TRAINER,
        ("batch_size", _ANY): {"micro_batch_size": _ANY},
        ("optimizer_implementation", "fused"): {"optimizer": "adamw_torch_fused"},
        ("optimizer", "adamw-8bit"): {"optimizer": "adamw_bnb_8bit"},
        ("loss", "chunked"): {"chunked_cross_entropy": True},
        ("lora_rank", _ANY): {"adapter": "lora", "lora_r": _ANY, "lora_target_modules": ["q_proj", "v_proj"]},
        ("quantization", "nf4-dq"): {"adapter": "qlora", "load_in_4bit": True},
    },
    LLAMA_FACTORY: {
        **_TRAINER,
        ("attention", "sdpa"): {"flash_attn": "sdpa"},
        ("lora_rank", _ANY): {"finetuning_type": "lora", "lora_rank": _ANY, "lora_target": "q_proj,v_proj"},
        ("weights_dtype", "bf16"): {},  # Under LoRA it loads the weights as they are stored.
        ("quantization", "nf4-dq"): {"quantization_bit": 4},
    },
    TRL: {
        **_TRAINER,
        ("lora_rank", _ANY): {"use_peft": True, "lora_r": _ANY, "lora_dropout": 0.0},
        ("weights_dtype", "bf16"): {"dtype": "bfloat16"},
        ("weights_dtype", "fp16"): {"dtype": "float16"},
        ("quantization", "nf4-dq"): {"load_in_4bit": True, "use_bnb_nested_quant": True},
    },
}


def keys_for(tool: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Empty unless the tool has a key for every one of the changes.

    >>> keys_for(AXOLOTL, {"batch_size": 2, "gradient_accumulation": 4})
    {'micro_batch_size': 2, 'gradient_accumulation_steps': 4}
    """
    keys: dict[str, Any] = {}
    for name, value in changes.items():
        if (rule := _RULES[tool].get((name, value), _RULES[tool].get((name, _ANY)))) is None:
            return {}
        keys |= {key: value if spelt is _ANY else spelt for key, spelt in rule.items()}
    return keys
