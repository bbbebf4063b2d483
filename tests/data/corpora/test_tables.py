import csv
import io
import json
import random

import pytest

from asr_recipe.data.cuts import load_samples
from asr_recipe.errors import UserError

CLEAN = 'audio,start,end,text\n声音/a b.wav,0.5,1.25,"Ça va, 世界"\n声音/a b.wav,1.5,2,"say ""hi"""\n'
SAVED = {
    "clean.csv": CLEAN,
    "excel.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n") + ",,,\r\n",
    "titled.csv": "My corpus,,,\n\n" + CLEAN,
    "joined.csv": CLEAN + "audio,start,end,text\n",
    "windows.csv": CLEAN.replace("/", "\\"),
    "german.csv": "sep=;\nPath;Start;End;Sentence\n"
    '声音/a b.wav;0,5;1,250;Ça va, 世界\n声音/a b.wav;1,5;2;"say ""hi"""\n',
    "unquoted.tsv": "text\taudio\toffset\tduration\n"
    'Ça va, 世界\t声音/a b.wav\t.5\t.75\nsay "hi"\t声音/a b.wav\t1.5\t.5',
    "clock.csv": CLEAN.replace("0.5", "00:00:00.5").replace(",2,", ", 0:02 ,"),
    "nemo.json": "\n".join(
        json.dumps({"audio_filepath": "声音/a b.wav", "offset": start, "duration": duration, "text": text})
        for start, duration, text in [(0.5, 0.75, "Ça va, 世界"), (1.5, 0.5, 'say "hi"')]
    ),
}


def texts(space, manifest):
    return [cut.supervisions[0].text for cut in space.cuts(manifest).values()]


@pytest.mark.parametrize("name", SAVED)
def test_tables_as_people_save_them(space, name):
    samples = space.audio("声音/a b.wav", 2)[:, 0]
    corpus = space.prepare(space.text(name, SAVED[name]))
    first, second = space.cuts(corpus.train[0]).values()
    assert texts(space, corpus.train[0]) == ["Ça va, 世界", 'say "hi"']
    assert (first.id, second.id) == ("a_b-00000500", "a_b-00001500")
    assert (load_samples(first, 16000) == samples[8000:20000]).all()
    assert (load_samples(second, 16000) == samples[24000:]).all()


@pytest.mark.parametrize("separator", ",;\t|")
def test_random_text_survives_pythons_csv_writer(space, separator):
    rng = random.Random(0)
    expected = ["".join(rng.choices("ab \"',;|é中\\", k=rng.randint(0, 8))).strip() for _ in range(100)]
    table = io.StringIO()
    csv.writer(table, delimiter=separator).writerows(
        [("id", "text", "audio"), *((n, text, "a.wav") for n, text in enumerate(expected))]
    )
    space.audio("a.wav")
    assert texts(space, space.prepare(space.text("t.csv", table.getvalue())).train[0]) == expected


@pytest.mark.parametrize("separator", ",\t")
def test_the_transcript_of_a_long_recording_fits_in_a_cell(space, separator):
    space.audio("a.wav")
    text = "one, two " * 20_000 + "three"
    table = space.text("t.csv", f'audio{separator}text\na.wav{separator}"{text}"\n')
    assert texts(space, space.prepare(table).train[0]) == [text]


def test_a_stray_quotation_mark_in_a_tsv_swallows_no_row(space):
    space.audio("a.wav")
    table = space.table("t.tsv", ["id", "audio", "text"], [1, "a.wav", '"Go on'], [2, "a.wav", 'and stop"'])
    assert texts(space, space.prepare(table).train[0]) == ['"Go on', 'and stop"']


def test_rows_that_cannot_be_read_are_named(space):
    space.audio("a.wav", 2)
    good = "".join(f"ok{n},a.wav,,,,fine\n" for n in range(7))
    bad = "a,a.wav,x,1,,t\nb,a.wav,1,0.5,,t\nc,a.wav,1,9,,t\nd,a.wav,,,1,t\ne,a.wav,,,,one, two\nf,a.wav\ng,a.wav,,1,,t"
    corpus = space.prepare(space.text("t.csv", f"id,audio,start,end,channel,text\n{good}{bad}"))
    assert dict(space.reasons(corpus)) == {
        **dict.fromkeys("abeg", "malformed line"),
        "c": "outside its recording",
        "d": "no such channel",
        "f": "no transcript",
    }


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("a.wav,hello\n", "needs a header row"),
        ("audio,text,Text\na.wav,a,b\n", "two columns are named"),
        ('audio,text\na.wav,"open\na.wav,b\n', r"t\.csv:2: a quotation mark"),
        ("audio;start;text\na.wav;1,234;a\n", r"t\.csv:2: 1,234 could be 1\.234 or 1234"),
        ("audio,text\n", "lists no utterances"),
    ],
)
def test_ambiguous_tables_are_refused(space, table, message):
    with pytest.raises(UserError, match=message):
        space.prepare(space.text("t.csv", table))


def test_files_of_one_name_in_several_folders_under_corpus_root(space):
    for name in "clips/x/1.wav", "clips/y/1.wav":
        space.audio(name)
    table = space.table("t.tsv", ["audio", "text"], ["x/1.wav", "a"], ["y/1.wav", "b"], ["x/1.wav", "a"])
    corpus = space.prepare(table, root=str(space.folder / "clips"))
    assert list(space.cuts(corpus.train[0])) == ["1", "1-2"] and space.reasons(corpus) == [("1", "duplicate id")]
