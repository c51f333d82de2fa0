"""A model with random weights whose tokens are the stand-in server's: bytes, and one that ends a message."""

from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed


def save(folder):
    vocabulary = {f"b{byte}": byte for byte in range(256)} | {"<end>": 256, "<pad>": 257}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "<pad>")), eos_token="<end>", pad_token="<pad>"
    )
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(folder)
    set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=258, num_hidden_layers=1, **sizes)).save_pretrained(folder)
    return str(folder)
