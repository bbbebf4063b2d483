"""Synthesise the two demo corpora with espeak-ng (Debian: apt install espeak-ng). Every run gives the same speech.

    python local/make_demo_corpus.py librispeech
    python local/make_demo_corpus.py aishell

An archive holds one long Opus file for each speaker of each part, since Ogg's headers would outweigh short clips,
and index.json.gz, which says where each utterance and word lies. asr_recipe/data/corpora/demo.py unpacks it.
"""

import argparse
import ctypes
import ctypes.util
import gzip
import io
import json
import random
import tarfile
from dataclasses import dataclass

import numpy as np
import soundfile

from asr_recipe.audio import resample
from asr_recipe.data.corpora.demo import archive_path
from asr_recipe.files import written_whole

RATE = 16000
OPUS_COMPRESSION = 0.985  # libsndfile maps 0..1 to 256..6 kbit/s, so this is 9.75 kbit/s
VARIANTS = ["m1", "m3", "m7", "f1", "f2", "f4"]
TRAIN, DEV, TEST = 480, 40, 100  # utterances


@dataclass(frozen=True)
class Language:
    voice: str
    speeds: tuple[int, int]  # words a minute
    parts: tuple[str, str, str]
    slots: list[str]  # a sentence is one entry from each of four or five slots, in any order
    pinyin: str = ""  # espeak-ng misreads characters that have several readings


LANGUAGES = {
    # No function words: espeak-ng reports one start time for pairs such as "on the".
    "librispeech": Language(
        voice="en-us",
        speeds=(150, 200),
        parts=("train-clean-100", "dev-clean", "test-clean"),
        slots=[
            "bring open find push watch carry choose",
            "red green blue yellow purple orange silver",
            "table window jacket apple camera box music",
            "zero one two three four six seven",
            "kitchen garden office station north house",
            "today monday slowly now please again",
        ],
    ),
    # No two characters share a syllable, whatever its tone.
    "aishell": Language(
        voice="cmn-latn-pinyin",
        speeds=(150, 200),
        parts=("train", "dev", "test"),
        slots=[
            "我 你 他 老师 朋友",
            "看 找 送 画 追 喂",
            "一 二 三 四 五 六 七 八 九",
            "红 黄 蓝 粉 白 黑",
            "猫 狗 马 兔 鱼 鸟 羊",
            "春天 明天 昨天 晚上",
            "厨房 公园 学校 河边",
        ],
        pinyin="我wo3 你ni3 他ta1 老lao3 师shi1 朋peng2 友you3 看kan4 找zhao3 送song4 画hua4 追zhui1 喂wei4 "
        "一yi1 二er4 三san1 四si4 五wu3 六liu4 七qi1 八ba1 九jiu3 红hong2 黄huang2 蓝lan2 粉fen3 白bai2 黑hei1 "
        "猫mao1 狗gou3 马ma3 兔tu4 鱼yu2 鸟niao3 羊yang2 春chun1 天tian1 明ming2 昨zuo2 晚wan3 上shang4 "
        "厨chu2 房fang2 公gong1 园yuan2 学xue2 校xiao4 河he2 边bian1",
    ),
}


class Event(ctypes.Structure):
    """espeak_EVENT of the library's C interface."""

    END_OF_LIST, WORD = 0, 1
    _fields_ = [
        *[(name, ctypes.c_int) for name in ("type", "message", "text_position", "length", "milliseconds", "sample")],
        ("user_data", ctypes.c_void_p),
        ("id", ctypes.c_char * 8),
    ]


class Synthesiser:
    """espeak-ng's library; unlike the command, it tells when each word starts."""

    SYNCHRONOUS, SPEED, PITCH, UTF8 = 2, 1, 3, 1

    def __init__(self) -> None:
        self.library = ctypes.CDLL(ctypes.util.find_library("espeak-ng") or "libespeak-ng.so.1")
        self.rate = self.library.espeak_Initialize(self.SYNCHRONOUS, 0, None, 0)
        signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.POINTER(Event))
        self.callback = signature(self._receive)
        self.library.espeak_SetSynthCallback(self.callback)
        ctypes.CDLL(None).srand(0)  # the library's breath noise comes from rand()
        self.samples: list[int] = []
        self.starts: list[float] = []

    def _receive(self, samples, count, events) -> int:
        self.samples += samples[:count]
        for event in events:
            if event.type == Event.END_OF_LIST:
                break
            if event.type == Event.WORD and event.length:  # a pause is announced as a word of no length
                self.starts.append(event.milliseconds / 1000)
        return 0

    def say(self, text: str, voice: str, speed: int, pitch: int) -> tuple[np.ndarray, list[float]]:
        """Samples at RATE, and each word's start in seconds."""
        self.samples, self.starts = [], []
        if self.library.espeak_SetVoiceByName(voice.encode()):
            raise SystemExit(f"espeak-ng has no voice {voice}")
        self.library.espeak_SetParameter(self.SPEED, speed, 0)
        self.library.espeak_SetParameter(self.PITCH, pitch, 0)
        data = text.encode()
        self.library.espeak_Synth(data, ctypes.c_size_t(len(data) + 1), 0, 1, 0, self.UTF8, None, None)
        return resample(np.array(self.samples, np.float32) / 32768, self.rate, RATE), self.starts


def sentences(language: Language, rng: random.Random) -> list[list[str]]:
    """Distinct sentences, so that none of dev or test is seen in training."""
    found: dict[str, list[str]] = {}
    while len(found) < TRAIN + DEV + TEST:
        entries = [rng.choice(slot.split()) for slot in rng.sample(language.slots, rng.choice([4, 5]))]
        found["".join(entries)] = entries
    return list(found.values())


def speak(synthesiser: Synthesiser, language: Language, entries: list[str], variant: str, rng: random.Random):
    """One utterance's samples, and its (word, start, end) times. Each Chinese character is a word."""
    readings = {entry[0]: entry[1:] for entry in language.pinyin.split()}
    words = list("".join(entries)) if readings else entries
    spoken = " ".join(readings.get(word, word) for word in words)
    voice = f"{language.voice}+{variant}"
    samples, starts = synthesiser.say(spoken, voice, rng.randint(*language.speeds), rng.randint(40, 60))
    if len(starts) != len(words):
        raise SystemExit(f"espeak-ng gave {len(starts)} start times for: {spoken}")

    # espeak-ng gives no end times: a word ends at its last audible sample before the next one starts.
    audible = np.flatnonzero(np.abs(samples) > 0.01) / RATE
    ends = [audible[audible < limit][-1] for limit in [*starts[1:], np.inf]]
    before, after = rng.randint(5, 20) / 100, rng.randint(15, 30) / 100
    samples = np.pad(samples[: round(ends[-1] * RATE)], (round(before * RATE), round(after * RATE)))
    samples *= rng.uniform(0.4, 0.9)
    if rng.random() < 0.5:  # so that a model meets both digital silence and a noise floor
        samples += np.random.default_rng(rng.getrandbits(32)).normal(0, rng.uniform(1e-4, 1e-3), len(samples))
    times = [(word.upper(), round(a + before, 3), round(b + before, 3)) for word, a, b in zip(words, starts, ends)]
    return samples, times


def make_archive(name: str) -> None:
    language, rng, synthesiser = LANGUAGES[name], random.Random(0), Synthesiser()
    texts = sentences(language, rng)
    members, index = {}, []
    for part, chosen in zip(language.parts, [texts[:TRAIN], texts[TRAIN:-TEST], texts[-TEST:]]):
        for speaker, variant in enumerate(VARIANTS):
            clips, utterances = [], []
            for entries in chosen[speaker :: len(VARIANTS)]:
                samples, times = speak(synthesiser, language, entries, variant, rng)
                clips.append(samples)
                words = [] if part.startswith("train") else times
                utterances.append({"text": " ".join(entries).upper(), "samples": len(samples), "words": words})
            file, opus = f"{part}-{speaker + 1}.opus", io.BytesIO()
            soundfile.write(opus, np.concatenate(clips), RATE, "OPUS", format="OGG", compression_level=OPUS_COMPRESSION)
            members[file] = opus.getvalue()
            index.append({"file": file, "part": part, "speaker": speaker + 1, "utterances": utterances})
    members["index.json.gz"] = gzip.compress(json.dumps(index, ensure_ascii=False).encode(), mtime=0)

    with written_whole(archive_path(name)) as scratch, tarfile.open(scratch, "w") as archive:
        for file, data in members.items():
            member = tarfile.TarInfo(file)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    minutes = sum(utterance["samples"] for entry in index for utterance in entry["utterances"]) / RATE / 60
    print(f"{archive_path(name)}: {minutes:.1f} minutes in {archive_path(name).stat().st_size:,} bytes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=list(LANGUAGES))  # one a process: espeak-ng carries state between sentences
    make_archive(parser.parse_args().name)
