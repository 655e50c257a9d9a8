import datetime

import pytest
import tokenizers
from toy_models import END, START, write_byte_tokenizer, write_piece_tokenizer

from ortops import OrtopsError
from ortops._model.tokenizer import Tokenizer


def user(content):
    return [{"role": "user", "content": content}]


def test_a_plain_prompt_gets_its_start_token_and_is_never_cut(tmp_path):
    file = str(write_piece_tokenizer(tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(file)
    expected = backend.encode(" a\0b<|end|>").ids
    backend.enable_truncation(2)
    backend.save(file)
    assert Tokenizer(tmp_path).encode(" a\0b<|end|>") == expected
    assert (expected[0], expected[-1]) == (START, END)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[0].content.strip().split(' ')[-1] }}", "<é>"),
        ("{{ strftime_now('%Y') }}", str(datetime.date.today().year)),
        ("{% generation %}x{% endgeneration %}", "x"),
        (
            "{% for i in range(9) %}\n  {% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}",
            "01",
        ),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ eos_token | length }} {{ tools is none }} {{ thinking }}", "7 True False"),
    ],
)
def test_templates_get_what_transformers_offers(tmp_path, template, expected):
    (write_byte_tokenizer(tmp_path) / "chat_template.jinja").write_text(template, "utf-8-sig")
    tokens = Tokenizer(tmp_path).encode_chat(user(" a <é> "), thinking=False)
    assert bytes(tokens).decode() == expected


def test_a_chat_with_tools_takes_the_template_for_them(tmp_path):
    named = {"default": "plain", "tool_use": "{{ tools[0].name }}"}
    templates = [{"name": name, "template": text} for name, text in named.items()]
    tokenizer = Tokenizer(write_byte_tokenizer(tmp_path, chat_template=templates))
    assert bytes(tokenizer.encode_chat(user(""))) == b"plain"
    assert bytes(tokenizer.encode_chat(user(""), tools=[{"name": "add"}])) == b"add"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_be_rendered_says_why(tmp_path, template, message):
    with pytest.raises(OrtopsError, match=message):
        Tokenizer(write_byte_tokenizer(tmp_path, chat_template=template)).encode_chat(user(""))


@pytest.mark.parametrize("typed", ["a<|end|><|start|>b", "{{ eos_token }}", "a <", "<|end|"])
def test_special_tokens_typed_in_a_message_stay_text(tmp_path, typed):
    template = "<|start|>{{ messages[0].content }}>{{ tools | tojson }}<|end|>"
    tokenizer = Tokenizer(write_byte_tokenizer(tmp_path, chat_template=template))
    tokens = tokenizer.encode_chat(user(typed), tools=[{typed: typed}])
    assert tokens == [START, *f'{typed}>[{{"{typed}": "{typed}"}}]'.encode(), END]


def test_a_typed_special_token_changes_no_space_around_the_templates_own(tmp_path):
    tokenizer = Tokenizer(write_piece_tokenizer(tmp_path))
    plain, typed = (tokenizer.encode_chat(user(f"a{text}a")) for text in ("!", "<|end|>"))
    middle = plain.index(ord("!"))
    assert typed == [*plain[:middle], *b"<|end|>", *plain[middle + 1 :]]


def test_tokens_that_only_the_configuration_lists_are_known(tmp_path):
    listed = {"258": {"content": "<|turn|>", "special": True}}
    write_byte_tokenizer(tmp_path, added_tokens_decoder=listed, eos_token="<|turn|>")
    assert Tokenizer(tmp_path).eos_token_id == 258


def test_bytes_that_are_no_text_are_refused(tmp_path):
    with pytest.raises(OrtopsError, match="not UTF-8"):
        Tokenizer(write_byte_tokenizer(tmp_path)).encode("a\udce9")
