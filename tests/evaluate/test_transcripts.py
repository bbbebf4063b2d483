import json

import pytest

from asr_recipe.errors import UserError
from asr_recipe.evaluate.transcripts import score_files
from asr_recipe.text.policy import TextConfig

TABLE = "id\taudio\ttext\nu1\twav/u1.flac\thello, world\nu2\twav/u2.flac\t你好\nu3\twav/u3.flac\t\n"
FORMS = {
    "table": TABLE,
    "kaldi": "u2  你 好\nu1 hello, world\nu3\n",
    "tabs": "u1\thello, world\nu2\t你好\nu3\n",
    "trn": "hello, world (u1)\n你好 (u2)\n(u3)\n",
    "transcribe": "/my data/u1.wav\thello world\n/my data/u2.wav\t你好\n/my data/u3.wav\t\n",
    "windows paths": "C:\\data\\u1.WAV\thello world\r\nC:\\data\\u2.WAV\t你好\r\nC:\\data\\u3.WAV\r\n",
    "csv": 'Text,ID\n"hello,\nworld",u1\n你好,u2\n,u3\n',
    "spreadsheet": "\ufeffResults;\r\n\r\nUtt ID;Transcript\r\nu1;hello, world\r\n;\r\nu2;你好\r\nu3\r\n",
    "jsonl": '{"id":"u1","audio":"a/u1.wav","text":"hello world"}\n\n{"id":"u2","text":"你好"}\n{"id":"u3","text":""}',
    "nemo": "\n".join(
        json.dumps({"audio_filepath": f"u{i}.wav", "text": text})
        for i, text in enumerate(["hello world", "你好", ""], 1)
    ),
}


@pytest.fixture
def scored(tmp_path):
    def run(reference, hypothesis):
        (tmp_path / "ref").write_bytes(reference.encode())
        (tmp_path / "hyp").write_bytes(hypothesis.encode())
        return score_files(tmp_path / "ref", tmp_path / "hyp", TextConfig())

    return run


@pytest.mark.parametrize("reference", FORMS)
def test_every_form_matches_every_other(scored, reference):
    for form, hypothesis in FORMS.items():
        result = scored(FORMS[reference], hypothesis)
        assert sorted(utterance.hypothesis for utterance in result.details) == ["", "HELLO WORLD", "你好"], form
        assert (result.errors, result.missing, result.unknown) == (0, [], []), form


@pytest.mark.parametrize("reference", ["id,audio,text\n2,a/1.wav,x\n1,b/1.wav,y\n", "a/1.wav\tx\nb/1.wav\ty\n"])
def test_equal_file_names_are_told_apart_by_their_folders(scored, reference):
    rows = [{"id": "1", "audio": "/data/b/1.wav", "text": "y"}, {"id": "1", "audio": "/data/a/1.wav", "text": "x"}]
    hypothesis = "\n".join(map(json.dumps, rows))
    assert scored(reference, hypothesis).errors == scored(hypothesis, hypothesis).errors == 0


def test_segments_of_one_recording_are_matched_by_id(scored):
    assert scored("id,audio,text\ns1,a.wav,x\ns2,a.wav,y\n", "s2 y\ns1 x\n").errors == 0


def test_a_file_with_both_texts_is_not_scored_against_itself(scored):
    both = '{"audio_filepath": "a.wav", "text": "one two", "pred_text": "one"}'
    assert scored(both, both).wer == 50


def test_missing_and_unknown_utterances_are_named(scored):
    result = scored(TABLE, "u1 hello world\nu9 stray\n")
    assert (result.missing, result.unknown, result.deletions) == (["u2", "u3"], ["u9"], 2)
    assert scored(TABLE, "").wer == 100


def test_a_kaldi_folder_stands_for_its_text(tmp_path):
    (tmp_path / "text").write_text("u1 a b\n")
    assert score_files(tmp_path, tmp_path / "text", TextConfig()).words == 2


@pytest.mark.parametrize(
    ("reference", "hypothesis", "message"),
    [
        ("", "u1 a", "ref: holds no transcripts"),
        ("u1 a\nu1 b\n", "u1 a", "ref:2: a second transcript of u1"),
        (TABLE, "u1 a\nu1 b\n", "hyp:2: a second transcript of u1"),
        (TABLE, "hello world\n", "no utterance in common.*hello.*u1, u2, u3"),
        ("a/1.wav\tx\nb/1.wav\ty\n", "1 x\n", "hyp:1: 1 fits several references: a/1.wav, b/1.wav"),
        ("u1,a b\nu2,c d\n", "u1,a b\nu2,c d\n", "ref: .* needs a header row"),
        ("u1\tann\ta b\n", "u1 a b", "ref: .* needs a header row"),
        (TABLE, "id,text\nu1,hello, world\n", "hyp:2: 3 cells under 2 columns"),
        (TABLE, "id,text,text\nu1,a,b\n", "hyp:1: two columns are named text"),
        (TABLE, '{"id": "u1", "text": "a"}\n{"id": "u2", "te', "hyp:2: not a JSON object"),
        (TABLE, '{"id": "u1", "words": "a"}', "hyp:1: needs a 'text'"),
        (TABLE, "a (u1)\nb (u2)\nc u3\n", r"hyp:3: expected 'text \(id\)'"),
    ],
)
def test_what_cannot_be_matched_for_certain_is_refused(scored, reference, hypothesis, message):
    with pytest.raises(UserError, match=message):
        scored(reference, hypothesis)


@pytest.mark.parametrize("more", ["", "ann/wav/2.wav\ty\n"])
def test_a_file_of_the_same_name_from_another_folder_is_not_taken_for_it(scored, more):
    result = scored("/r/ann/wav/1.wav\tx\n/r/ann/wav/2.wav\ty\n", f"/d/ann/wav/1.wav\tx\n/d/bob/wav/2.wav\ty\n{more}")
    assert (result.unknown, result.missing) == (["/d/bob/wav/2.wav"], [] if more else ["/r/ann/wav/2.wav"])


def test_equal_ids_match_whatever_the_folders(scored):
    table = "id,audio,text\nu1,dev/u1.wav,x\nu2,extra/u2.wav,y\n"
    assert scored(table, table.replace("extra", "dev")).errors == 0


def test_a_comma_in_a_folders_name_makes_no_table(scored):
    assert scored("a x\n", "calls,2024/a.wav\tx\n").errors == 0
