"""What the scripts here share: a small Llama, and a tokenizer that needs no download."""

import tokenizers
import transformers

WORDS = [f"w{number}" for number in range(4000)]
SIZES = {
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
}
PARAMETERS = 2 * 4096 * 512 + 4 * (4 * 512 * 512 + 3 * 512 * 1024 + 2 * 512) + 512


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def tokenizer():
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<end>", "<unknown>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def text(length):
    return " ".join(WORDS[:length]) + " "
