import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from kapitsa_jax.chat.tokenizer import Detokenizer, Tokenizer
from kapitsa_jax.errors import RequestError
from tests.chat.samples import TAGS, preset_model, write_text_files

CONTROL = ["<|im_start|>", "<|im_end|>", *TAGS]
TEXTS = st.lists(
    st.sampled_from([*CONTROL, "<|im_", "end|>", " ", "\n", "the", "é", "e\u0301"])
    | st.text(max_size=4)
).map("".join)
quick = settings(max_examples=150, derandomize=True, deadline=None)


def sentencepiece_like():
    """Marks only the first word of a text, falls back to bytes, and has tokens that eat space."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "h", "e", "th", "the", "▁the"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the")]
    model = tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = tokenizers.decoders.Sequence(
        [
            tokenizers.decoders.Replace("▁", " "),
            tokenizers.decoders.ByteFallback(),
            tokenizers.decoders.Fuse(),
        ]
    )
    backend.add_special_tokens(
        [
            tokenizers.AddedToken("<|im_start|>", rstrip=True, special=True),
            tokenizers.AddedToken("<|im_end|>", lstrip=True, special=True),
        ]
    )
    backend.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in TAGS])
    start = ("<|im_start|>", backend.token_to_id("<|im_start|>"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[start]
    )
    return backend


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def pair(request, tmp_path_factory):
    """The library's tokenizer, and ours around it."""
    if request.param == "sentencepiece":
        backend = sentencepiece_like()
    else:
        folder = write_text_files(tmp_path_factory.mktemp("model"))
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return backend, Tokenizer(backend, " ".join(TAGS))


@quick
@given(head=TEXTS, tail=TEXTS)
def test_cached_segments_give_the_ids_of_the_whole(pair, head, tail):
    backend, tokenizer = pair
    for text in (head, head + tail):
        assert tokenizer.encode(text).tolist() == backend.encode(text, add_special_tokens=False).ids
        assert tokenizer.encode_document(text).tolist() == backend.encode(text).ids


@quick
@given(text=TEXTS)
def test_shielded_text_is_tokenised_as_if_control_tokens_did_not_exist(pair, text):
    backend, tokenizer = pair
    bare = tokenizers.Tokenizer(backend.model)
    bare.normalizer, bare.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    assert tokenizer.encode(tokenizer.shield(text)).tolist() == bare.encode(text).ids
    framed = tokenizer.encode(f"<|im_start|><think>{tokenizer.shield(text)}</think>").tolist()
    control = [backend.id_to_token(id) for id in framed if backend.id_to_token(id) in CONTROL]
    assert control == ["<|im_start|>", "<think>", "</think>"]


@quick
@given(text=TEXTS)
def test_token_by_token_decoding_equals_decoding_at_once(pair, text):
    backend, tokenizer = pair
    ids, detokenizer = backend.encode(text).ids, Detokenizer(tokenizer)
    assert "".join(map(detokenizer.feed, ids)) + detokenizer.close() == backend.decode(ids)


def test_only_the_new_tail_is_tokenised(pair):
    backend, seen = pair[0], []

    class Watched:
        def __getattr__(self, name):
            return getattr(backend, name)

        def encode_batch_fast(self, texts, **options):
            seen.extend(texts)
            return backend.encode_batch_fast(texts, **options)

    tokenizer = Tokenizer(Watched())
    tokenizer.encode("<|im_start|>old", "a")
    seen.clear()
    tokenizer.encode("<|im_start|>old<|im_start|>new", "a")
    assert seen == ["<|im_start|>new"]
    tokenizer.encode("<|im_start|>old", "another tenant")
    assert seen[-1] == "<|im_start|>old"


def test_ids_beyond_a_presets_tokenizer_decode_to_nothing():
    tokenizer = preset_model().tokenizer
    detokenizer = Detokenizer(tokenizer)
    assert [detokenizer.feed(id) for id in (104, 511, 248000, 105)] == ["h", "", "", "i"]
    assert tokenizer.decode([104, 511, 105]) == "hi"


@pytest.mark.parametrize("method", ["encode", "shield", "shield_turns"])
def test_a_text_is_refused_by_its_length_alone(method):
    tokenizer = Tokenizer(sentencepiece_like())
    tokenizer.limit = 10
    with pytest.raises(RequestError, match="too long: over 80 characters"):
        getattr(tokenizer, method)("e" * 81)
