"""One path through every dependency, which CI also takes at the oldest versions that we allow."""

import tokenizers
import torch
import transformers

from ortops import Generator

WORDS = [f"w{index}" for index in range(32)]


def test_a_checkpoint_is_exported_fused_and_continued(ortops, tmp_path):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.3,
        eos_token_id=None,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "w1 {% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "checkpoint")
    expected = model.generate(torch.tensor([[1, 7, 9]]), max_new_tokens=5)[0, 3:].tolist()

    status, _, errors = ortops("export", tmp_path / "checkpoint", tmp_path / "export")
    assert status == 0, errors
    for name, *options in ("dense", "--norms", "--pack-qkv"), ("paged", "--paged"):
        fused = tmp_path / name
        status, _, errors = ortops("fuse", tmp_path / "export", fused, "--strict", *options)
        assert status == 0, errors
        generator = Generator(fused, device="cpu")
        (request,) = generator.generate(["w7 w9"], max_new_tokens=5, chat=True)
        assert request.tokens == expected
