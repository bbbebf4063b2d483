import functools
import pickle
import random

import pytest
import sentencepiece

from asr_recipe.errors import UserError
from asr_recipe.text.byte_level import LETTERS, to_letters
from asr_recipe.text.policy import TextConfig, split_words
from asr_recipe.text.tokenizer import Tokenizer

RESERVED = ["<blk>", "<sos/eos>", "<unk>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
ICEFALL_OPTIONS = {"user_defined_symbols": RESERVED[:2], "unk_id": 2, "bos_id": -1, "eos_id": -1}


def from_symbols(folder, symbols, policy=None):
    path = folder / "tokens.txt"
    path.write_text("".join(f"{symbol} {i}\n" for i, symbol in enumerate(symbols)), encoding="utf-8")
    return Tokenizer.load(path, policy)


def foreign_model(folder, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "a black bulk"] * 3),
        model_prefix=folder / "foreign",
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return folder / "foreign.model"


def spelled(tokenizer, text):
    return [tokenizer.pieces[i] for i in tokenizer.encode(text)]


@pytest.fixture
def bilingual(tmp_path):
    return from_symbols(tmp_path, [*RESERVED, *BYTES, "▁", "▁THE", "▁T", "RE", "H", "E", "你", "好", "#0", "#1"])


def test_symbol_table_with_bytes(bilingual):
    assert (bilingual.size, bilingual.unk_id) == (267, 2)
    assert spelled(bilingual, "there 你们 he") == ["▁THE", "RE", "你", "<0xE4>", "<0xBB>", "<0xAC>", "▁", "H", "E"]
    spans = bilingual.word_spans(bilingual.encode("there 你们 he"))
    assert spans == [("THERE", 0, 2), ("你", 2, 3), ("们", 3, 6), ("HE", 7, 9)]


def test_character_table_without_a_space(tmp_path):
    tokenizer = from_symbols(tmp_path, [*RESERVED, "甲", "A", "#", "#0"])
    assert tokenizer.size == 6
    assert tokenizer.encode("甲 a 乙") == [3, 4, 2]
    assert tokenizer.decode([0, 3, 1, 4, 2]) == "甲A"


def test_symbol_table_as_saved_on_windows(tmp_path):
    (tmp_path / "t.txt").write_bytes("\ufeff<blk>\t0\r\n<unk> 1\r\n\r\nA 3 \r\n 2\r\n".encode())
    assert Tokenizer.load(tmp_path / "t.txt").pieces == ["<blk>", "<unk>", "▁", "A"]


def test_s6_a_character_is_shown_only_when_whole(bilingual):
    ids = bilingual.encode("你们𠮷好")
    assert [bilingual.partial_length(ids[:n]) for n in range(10)] == [0, 1, 1, 1, 4, 4, 4, 4, 8, 9]
    assert [bilingual.decode(ids[:n]) for n in range(1, 6)] == ["你", "你", "你", "你们", "你们"]


def test_any_ids_give_valid_text_whose_words_are_spelled_by_their_spans(bilingual):
    generator = random.Random(0)
    choices = [0, 1, 2, *range(259, 267), *(3 + byte for byte in "们é𠮷".encode() * 3)]
    for _ in range(2000):
        ids = generator.choices(choices, k=generator.randrange(10))
        text, spans = bilingual.decode(ids), bilingual.word_spans(ids)
        assert "\ufffd" not in text
        assert [word for word, _, _ in spans] == split_words(text)
        assert [bilingual.decode(ids[first:end]) for _, first, end in spans] == split_words(text)


def test_a_text_continued_between_any_two_characters_equals_the_whole(bilingual):
    rng = random.Random(0)
    for _ in range(300):
        words = [bilingual.encode(word) for word in rng.choices(["a", "play", "你", "好", "é"], k=5)]
        parts = [rng.choice([ids, ids[:1], ids[1:], []]) for ids in words]
        parts = [ids[: bilingual.partial_length(ids)] for ids in parts]
        text = functools.reduce(bilingual.continued, parts, "")
        assert text.rstrip(" ") == bilingual.decode([token for ids in parts for token in ids])


def test_d8_a_literal_blank_is_never_id_0(tmp_path):
    path = foreign_model(tmp_path, **ICEFALL_OPTIONS)
    assert 0 in sentencepiece.SentencePieceProcessor(str(path)).encode("the <blk> cat")
    tokenizer = Tokenizer.load(path, TextConfig("lower", "keep"))
    assert tokenizer.encode("the <blk> cat <sos/eos>") == tokenizer.encode("the cat")


def test_d8_a_tokenizer_without_a_blank_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"foreign\.model: id 0 is '<unk>'.*blank"):
        Tokenizer.load(foreign_model(tmp_path))


@pytest.mark.parametrize(
    ("pieces", "policy"),
    [
        (["▁THE", "'", "A"], TextConfig("upper", "remove")),
        (["▁the", "'", "a"], TextConfig("lower", "remove")),
        (["▁The", "?", "a"], TextConfig("keep", "keep")),
        (["你", "好"], TextConfig()),
    ],
)
def test_pieces_imply_a_policy(tmp_path, pieces, policy):
    assert from_symbols(tmp_path, [*RESERVED, *BYTES, *pieces]).policy == policy


def test_byte_level_bpe_is_recognised_but_hausa_is_not(tmp_path):
    tokenizer = from_symbols(tmp_path, [*RESERVED, "▁", "▁OK", f"▁{to_letters('你')}", *LETTERS[33:97], *LETTERS[128:]])
    ids = tokenizer.encode("ok你鑫")
    assert (len(ids), tokenizer.decode(ids), tokenizer.policy.case) == (1 + 1 + 4, "OK你鑫", "upper")
    assert [word for word, _, _ in tokenizer.word_spans(ids)] == ["OK", "你", "鑫"]
    assert tokenizer.decode(ids[: tokenizer.partial_length(ids[:-1])]) == "OK你"
    hausa = from_symbols(tmp_path, [*RESERVED, *"▁ABƁƊƘƳ"])
    assert hausa.decode(hausa.encode("ɓaƙa")) == "ƁAƘA"


def test_a_partial_result_holds_back_only_the_pieces_of_its_unfinished_character(tmp_path):
    tokenizer = from_symbols(tmp_path, [*RESERVED, "▁", to_letters("鑫")[:2], *LETTERS[33:97], *LETTERS[128:]])
    first_two_bytes = len(RESERVED) + 1
    assert tokenizer.partial_length([*tokenizer.encode("a"), first_two_bytes]) == len(tokenizer.encode("a"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.txt", b"", "no symbol has id 0"),
        ("t.txt", b"<blk> 0\n<unk> 2\n", "no symbol has id 1"),
        ("t.txt", b"<blk> 0\n<unk> 1\nA 1\n", "line 3: id 1 is used twice"),
        ("t.txt", b"<blk> 0\nsome words here\n", "line 2"),
        ("t.txt", b"<blk> 0\nA 1\n", "no <unk>"),
        ("t.model", b"not a model", "sentencepiece"),
        ("t.model", b"", "sentencepiece"),
    ],
)
def test_damaged_files_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        Tokenizer.load(tmp_path / name)


def test_saving_and_pickling_keep_the_key_and_the_spelling(tmp_path, bilingual):
    model = Tokenizer.load(foreign_model(tmp_path, **ICEFALL_OPTIONS))
    assert model.key != bilingual.key
    for tokenizer in (model, bilingual):
        for copy in (Tokenizer.load(tokenizer.save(tmp_path / "copy")), pickle.loads(pickle.dumps(tokenizer))):
            assert (copy.key, copy.encode("the cat 你")) == (tokenizer.key, tokenizer.encode("the cat 你"))


def test_exported_tables_equal_sentencepiece_s_own(tmp_path):
    tokenizer = Tokenizer.load(foreign_model(tmp_path, **ICEFALL_OPTIONS))
    tokenizer.write_vocab(tmp_path / "bpe.vocab")
    tokenizer.write_tokens(tmp_path / "tokens.txt")
    assert (tmp_path / "bpe.vocab").read_bytes() == (tmp_path / "foreign.vocab").read_bytes()
    assert Tokenizer.load(tmp_path / "tokens.txt").pieces == tokenizer.pieces


def test_icefall_s_model_spells_as_in_sentencepiece(test_data):
    path = test_data / "models/xs/bpe.model"
    tokenizer, peer = Tokenizer.load(path), sentencepiece.SentencePieceProcessor(str(path))
    texts = [line.split("\t")[3] for line in (test_data / "corpora/libri7h/dev.tsv").read_text().splitlines()[1:]]
    assert (tokenizer.size, tokenizer.policy) == (128, TextConfig())
    assert tokenizer.encode_many(text.lower() for text in texts) == peer.encode(texts)
    assert [tokenizer.decode(ids) for ids in peer.encode(texts)] == texts
