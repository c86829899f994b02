"""`TextGenerator`."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

import kilnc
from kilnc.api.generation.sampling import Sampler
from kilnc.api.generation.text import until_stop
from tests.support.decoders import CONTEXT, decoder, empty_state, token_feeds, write_folder
from tests.support.models import reference

PROMPT = list(range(300, 600))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("model"), decoder(), "onnx/model_q4.onnx")


@pytest.fixture
def generator(folder):
    return kilnc.TextGenerator(folder)


def test_greedy_tokens_are_the_likeliest(generator):
    tokens, proto = list(generator.generate_ids(PROMPT, 30, ignore_eos=True)), decoder()
    logits, *_ = reference(
        proto, token_feeds(np.array([PROMPT + tokens[:-1]])) | empty_state(proto)
    )
    assert logits[0, -30:].argmax(-1).tolist() == tokens and len(set(tokens)) > 5


def test_an_unchanged_start_is_not_computed_again(generator, folder, monkeypatch):
    list(generator.generate_ids(PROMPT, 3))
    lengths, run = [], kilnc.Stream.run
    monkeypatch.setattr(
        kilnc.Stream, "run", lambda x, y: lengths.append(y["input_ids"].size) or run(x, y)
    )
    changed = [*PROMPT[:290], 7, 8]
    again = list(generator.generate_ids(changed, 2))
    assert again == list(kilnc.TextGenerator(folder).generate_ids(changed, 2))
    assert lengths == [2, 1, 256, 36, 1]


def test_calls_may_overlap(generator):
    prompts = PROMPT[:9], PROMPT[5:20]
    together = list(zip(*(generator.generate_ids(x, 8) for x in prompts), strict=True))
    assert together == list(
        zip(*(list(generator.generate_ids(x, 8)) for x in prompts), strict=True)
    )


def test_what_ends_the_text(generator):
    tokens = list(generator.generate_ids(PROMPT[:5], 12))
    generator.end_tokens = {tokens[6]}
    assert list(generator.generate_ids(PROMPT[:5], 12)) == tokens[: tokens.index(tokens[6])]
    assert len(list(generator.generate_ids([9] * (CONTEXT - 2), ignore_eos=True))) == 2
    text = "".join(generator.generate("Hello", 20, ignore_eos=True))
    stop = text[30:36]
    assert (
        "".join(generator.generate("Hello", 20, stop=stop, ignore_eos=True)) == text.split(stop)[0]
    )


def test_stop_strings_across_pieces():
    assert list(until_stop(["a<", "b<e", "nd", ">c"], ["<end>"])) == ["a", "<b"]
    assert list(until_stop(["a<e"], ["<end>"])) == ["a", "<e"]


def test_characters_come_whole(generator):
    tokenizer = generator.tokenizer
    assert list(tokenizer.decode([70], tokenizer.encode("é🙂a"))) == ["é", "🙂", "a"]


def test_the_chat_template_is_applied_in_a_sandbox(generator):
    tokenizer, messages = generator.tokenizer, [{"role": "user", "content": "Hi"}]
    assert tokenizer.encode(messages) == tokenizer.encode("user: Hi<end>>")
    tokenizer.chat_template = "{{ messages.__class__.__mro__ }}"
    with pytest.raises(kilnc.InputError, match="unsafe"):
        generator.generate(messages)


def test_sampling():
    logits = np.log(np.float32([0.1, 0.5, 0.15, 0.25]))

    def shares(**options):
        sampler = Sampler(**{"temperature": 1, "top_k": None, "top_p": None, "seed": 0, **options})
        counts = Counter(sampler(logits) for _ in range(2000))
        return pytest.approx([counts[token] / 2000 for token in range(4)], abs=0.03)

    assert shares() == [0.1, 0.5, 0.15, 0.25]
    assert shares(top_k=2) == [0, 2 / 3, 0, 1 / 3]
    assert shares(top_p=0.8) == [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9]
    assert shares(temperature=1e-9) == [0, 1, 0, 0]


def test_a_seed_repeats(generator):
    texts = ["".join(generator.generate("a", 9, temperature=9, seed=seed)) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ("a" * CONTEXT, {}, f"context of {CONTEXT}"),
        (["a"], {}, "list of messages"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"top_k": 0}, "top_k"),
        ("a", {"max_tokens": 1.5}, "max_tokens"),
        ("a", {"stop": [""]}, "stop"),
    ],
)
def test_wrong_arguments_fail_at_once(generator, prompt, options, message):
    with pytest.raises(kilnc.InputError, match=message):
        generator.generate(prompt, **options)


def test_a_compiled_file_and_the_builders_settings(generator, folder, tmp_path):
    generator.model.save(tmp_path / "model.kiln")
    (tmp_path / "genai_config.json").write_text(
        json.dumps({"model": {"eos_token_id": 4, "context_length": 9}})
    )
    loaded = kilnc.TextGenerator(tmp_path / "model.kiln")
    assert (loaded.end_tokens, loaded.context_length) == ({4}, 9)
    with pytest.raises(kilnc.ModelError, match=r"no tokenizer\.json"):
        loaded.generate("a")
    shutil.copy(folder / "tokenizer.json", tmp_path)
    shutil.copy(folder / "tokenizer_config.json", tmp_path)
    (tmp_path / "genai_config.json").unlink()
    assert kilnc.TextGenerator(tmp_path).end_tokens == {256}
    assert list(loaded.generate("a", 5)) == list(generator.generate("a", 5))


def test_a_folder_without_one_model(tmp_path):
    with pytest.raises(kilnc.ModelError, match=r"no \.onnx"):
        kilnc.TextGenerator(tmp_path)
    for name in "a.onnx", "b.onnx":
        (tmp_path / name).touch()
    with pytest.raises(kilnc.ModelError, match=r"a\.onnx, b\.onnx"):
        kilnc.TextGenerator(tmp_path)
