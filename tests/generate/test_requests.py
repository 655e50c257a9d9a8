"""What a request can ask for, on models whose logits are known."""

import os

import numpy as np
import pytest
from toy_models import END, START, write_bigram_model, write_scripted_model

from ortops import Generator, OrtopsError, Sampling

LOGITS = np.float32([2.0, 1.5, 1.2, -0.1, -0.2])


@pytest.fixture(scope="module")
def unigram(tmp_path_factory, device):
    """Its logits never change."""
    folder = write_bigram_model(tmp_path_factory.mktemp("unigram"), np.tile(LOGITS, (5, 1)))
    return Generator(folder, device=device)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """It answers a newline with "abé, x" and a turn that should never come."""
    script = [*"\nabé, x".encode(), START, ord("y"), END, ord("z")]
    return Generator(
        write_scripted_model(tmp_path_factory.mktemp("scripted"), script), device="cpu"
    )


@pytest.mark.parametrize(
    ("penalties", "prompt", "expected"),
    [
        ({"repetition_penalty": 2}, [0], [1, 2, 0, 0]),
        ({"repetition_penalty": 0.01}, [4, 2, 2], [2, 2, 2, 2]),
        ({"presence_penalty": 2.15}, [0, 0], [0, 1, 2, 3, 0]),
        ({"presence_penalty": 9, "repetition_penalty": 3}, [3], [0, 1, 2, 4, 3]),
    ],
)
def test_penalties_count_each_token_once_and_leave_the_logprobs(
    unigram, penalties, prompt, expected
):
    (request,) = unigram.generate(
        [prompt], max_new_tokens=len(expected), sampling=Sampling(**penalties)
    )
    assert request.tokens == expected
    logprobs = LOGITS - np.log(np.exp(LOGITS).sum())
    np.testing.assert_allclose(request.logprobs, logprobs[expected], atol=1e-5)


def test_a_hook_that_changes_nothing_changes_no_draw(unigram):
    options = {"sampling": Sampling(1.0, 0.9, seed=1, top_k=4), "max_new_tokens": 30}
    (plain,) = unigram.generate([[0]], **options)
    (hooked,) = unigram.generate([[0]], logits_hook=lambda request, logits: None, **options)
    assert hooked.tokens == plain.tokens
    np.testing.assert_allclose(hooked.logprobs, plain.logprobs, atol=1e-5)
    assert set(plain.tokens) == {0, 1, 2}


def test_a_hook_sees_its_request_and_may_return_new_logits(unigram):
    def count_down(request, logits):
        return np.where(np.arange(5) == 4 - len(request.tokens), logits, -np.inf)

    (request,) = unigram.generate([[0]], max_new_tokens=5, logits_hook=count_down)
    assert request.tokens == [4, 3, 2, 1, 0]


def test_n_samples_differ_and_repeat_with_their_seed(unigram):
    def samples(n):
        requests = unigram.generate(
            [[0], [1]], n=n, sampling=Sampling(2.0, seed=5), max_new_tokens=16
        )
        return [tuple(request.tokens) for request in requests]

    assert len(set(samples(3))) == 3
    assert samples(3)[::3] == samples(1)


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "abé, xy", "stop"),
        ({"stop": "é,"}, "ab", "stop"),
        ({"stop": ["x!", "<|start|>"]}, "abé, x", "stop"),
        ({"stop": ", x", "max_new_tokens": 5}, "abé,", "length"),
    ],
)
def test_a_text_ends_where_it_should_and_streams_the_same(scripted, options, text, reason):
    (request,) = scripted.generate(["\n"], **options)
    assert (request.text, request.finish_reason) == (text, reason)
    assert "".join(scripted.stream("\n", **options)) == text


def test_leaving_a_stream_cancels_its_request(scripted):
    pieces = scripted.stream("\n")
    assert next(pieces) == "a"
    pieces.close()
    assert scripted.pending == 0


def test_a_generator_refuses_another_ones_request(scripted, unigram):
    request = unigram.submit([0], max_new_tokens=1)
    for method in (scripted.cancel, scripted.stream):
        with pytest.raises(OrtopsError, match="this generator's submit"):
            method(request)
    assert unigram.step() == [request]


def test_messages_go_through_the_template(scripted):
    request = scripted.submit(
        [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
    )
    scripted.cancel(request)
    turns = [START, *b"system\nS", END, START, *b"user\nU", END, START, *b"assistant\n"]
    assert list(request.prompt) == turns


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([1, 258], {}, "token 258 is outside"),
        ([-1], {}, "token -1 is outside"),
        ([1.5], {}, "a prompt is text, token ids or a list of messages"),
        (7, {}, "a prompt is text"),
        ({"role": "user", "content": "a"}, {}, "a prompt is text"),
        ([{"content": "a"}], {}, "a dict with a role"),
        ([1], {"chat": True}, "takes messages"),
        ("a", {"tools": [{}]}, "takes messages"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ("a", {"max_new_tokens": 2.5}, "a whole number"),
        ("a", {"n": 0}, "n must be at least 1"),
        ("a", {"stop": [""]}, "stop must be strings"),
        ("a", {"stop": 5}, "stop must be strings"),
        ("a", {"sampling": 0.8}, "sampling must be a Sampling"),
        ("a", {"chat": True, "tools": {"name": "f"}}, "tools must be a list of JSON schemas"),
        ("a", {"chat": True, "tools": [len]}, "tools must be a list of JSON schemas"),
        ("a", {"chat": True, "template_arguments": "x"}, "template_arguments must be a Mapping"),
        ("a", {"chat": True, "template_arguments": {"messages": []}}, "the prompt is `messages`"),
        ([2**40], {}, "a prompt is text"),
        ("a", {"logits_hook": 1}, "must be a function"),
    ],
)
def test_a_bad_request_is_refused_and_nothing_is_queued(scripted, prompt, options, message):
    with pytest.raises(OrtopsError, match=message):
        scripted.generate(["good", prompt], **options)
    assert scripted.pending == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": "hot"},
        {"top_p": 0},
        {"top_k": -1},
        {"seed": 1.5},
        {"repetition_penalty": 0},
        {"presence_penalty": np.nan},
    ],
)
def test_bad_sampling_settings_are_refused_by_name(settings):
    with pytest.raises(OrtopsError, match=next(iter(settings)).replace("_", ".")):
        Sampling(**settings)


def test_a_snapshot_in_the_hugging_face_cache_loads_through_its_links(tmp_path):
    source = write_scripted_model(tmp_path / "source", b"abc", save_as_external_data=True)
    (tmp_path / "blobs").mkdir()
    (tmp_path / "snapshot/onnx").mkdir(parents=True)
    for number, file in enumerate(list(source.iterdir())):
        link = tmp_path / "snapshot" / ("" if file.suffix == ".json" else "onnx") / file.name
        link.symlink_to(os.path.relpath(file.rename(tmp_path / f"blobs/{number}"), link.parent))
    generator = Generator(tmp_path / "snapshot", device="cpu")
    assert generator.generate(["a"], max_new_tokens=2)[0].text == "bc"
