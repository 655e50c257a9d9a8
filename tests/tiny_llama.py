"""A tiny seeded Llama at each stage from checkpoint to paged model. It needs no network."""

import shutil

import pytest

from ortops._cli import main

END_OF_TEXT = 256
CHAT_TEMPLATE = (
    "{% for message in messages %}[{{ message['role'] }}]{{ message['content'] }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def byte_tokenizer():
    """Token n is byte n."""
    import transformers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
    vocabulary["<|endoftext|>"] = END_OF_TEXT
    return transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], chat_template=CHAT_TEMPLATE)


@pytest.fixture(scope="session")
def llama():
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=END_OF_TEXT + 1,
        hidden_size=256,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        initializer_range=0.1,  # sharp attention, so that a wrong key changes the tokens
        bos_token_id=None,
        eos_token_id=END_OF_TEXT,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(scope="session")
def greedy(llama):
    """The tokens that transformers generates for one prompt."""
    import torch

    def generate(prompt, count):
        ids = torch.tensor([list(prompt)])
        result = llama.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)
        return result[0, len(prompt) :].tolist()

    return generate


@pytest.fixture(scope="session")
def checkpoint(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    llama.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def exported(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "an export é"
    assert main(["export", str(checkpoint), str(folder)]) == 0
    return folder


def converted(exported, name, *options):
    assert main(["fuse", str(exported), str(exported.parent / name), "--strict", *options]) == 0
    return exported.parent / name


@pytest.fixture(scope="session")
def fused(exported):
    return converted(exported, "fused", "--norms", "--pack-qkv")


@pytest.fixture(scope="session")
def paged(exported):
    return converted(exported, "paged", "--paged", "--block-size=4")


@pytest.fixture(scope="session")
def paged_last(exported):
    return converted(
        exported, "paged-last", "--paged", "--last-token-logits", "--norms", "--pack-qkv"
    )


@pytest.fixture
def paged_copy(paged, tmp_path):
    return shutil.copytree(paged, tmp_path / "copy")
