"""Small corpora of tones in hiss, written with lhotse as stage 1 or a user would."""

import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Recording, SupervisionSegment

from asr_recipe.data.feeding.augment import AugmentConfig
from asr_recipe.data.feeding.feature_store import FeatureConfig, prepare_features
from asr_recipe.data.feeding.training_set import LoaderConfig, TrainingSet
from asr_recipe.data.prepared import PreparedCorpus
from asr_recipe.files import key_of
from asr_recipe.text.policy import TextConfig
from asr_recipe.text.tokenizer import Tokenizer


class Workshop:
    def __init__(self, folder):
        self.folder, self.work = folder, folder / "work"
        self.tokenizer = Tokenizer(["<blk>", "<sos/eos>", "<unk>", "▁", *"ABCDEFGHIJ"], TextConfig(), None)

    def cuts(self, name, seconds, rate=16000, texts=None):
        """Cut `name-12` says "bc"."""
        cuts, rng = [], np.random.default_rng(len(seconds))
        for number, duration in enumerate(seconds):
            time, path = np.arange(round(duration * rate)) / rate, self.folder / f"{name}-{number}.wav"
            tone = 0.3 * np.sin(2 * np.pi * rng.uniform(500, 2000) * time)
            soundfile.write(path, tone + rng.normal(0, 0.02, len(time)), rate)
            cut = Recording.from_file(path).to_cut()
            text = texts[number] if texts else "".join("abcdefghij"[int(digit)] for digit in str(number))
            cut.supervisions = [SupervisionSegment(cut.id, cut.id, 0, cut.duration, text=text)]
            cuts.append(cut)
        return CutSet.from_cuts(cuts)

    def manifest(self, cuts):
        path = self.folder / f"cuts-{len(list(self.folder.glob('cuts-*')))}.jsonl.gz"
        cuts.to_file(path)
        return path

    def corpus(self, *train, dev=(), noise=None, rate=16000):
        train = [self.manifest(source) if isinstance(source, CutSet) else source for source in train]
        dev = {f"dev{number}": self.manifest(cuts) for number, cuts in enumerate(dev)}
        noise = noise and self.manifest(noise.drop_supervisions())
        digests = {path: str(path) for path in [*train, *dev.values(), noise]}
        return PreparedCorpus("key", self.folder, rate, train, dev, {}, noise, [], digests, key_of(train))

    def features(self, corpus, speeds=(1.0,), stored=True):
        return prepare_features(corpus, FeatureConfig(stored=stored), list(speeds), self.work)

    def training_set(self, corpus, speeds=(1.0,), stored=True, augment=None, **loader):
        augment = AugmentConfig(speeds=list(speeds), **(augment or {}))
        features = self.features(corpus, speeds, stored)
        return TrainingSet(corpus, features, self.tokenizer, LoaderConfig(**loader), augment, self.work, self.fits)

    @staticmethod
    def fits(frames, tokens):
        return (frames >= 9) & (tokens <= (frames - 5) // 4)

    @staticmethod
    def epoch(plan, number=0):
        size = plan.batches_per_epoch
        return list(plan.batches(range(number * size, (number + 1) * size), workers=0, pin=False))


@pytest.fixture
def shop(tmp_path):
    return Workshop(tmp_path)


@pytest.fixture(scope="session")
def common(tmp_path_factory):
    """A workshop and a corpus with noise, for tests that change neither."""
    shop = Workshop(tmp_path_factory.mktemp("feeding"))
    seconds = np.random.default_rng(0).uniform(0.3, 2, 40)
    return shop, shop.corpus(shop.cuts("u", seconds), noise=shop.cuts("noise", [0.7, 3]))
