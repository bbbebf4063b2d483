"""Stage 3: the vocabulary of a prepared corpus."""

import json
import logging
import random
from dataclasses import asdict
from pathlib import Path

from asr_recipe.data.cuts import cut_lines, supervisions_of
from asr_recipe.data.prepared import PreparedCorpus
from asr_recipe.files import build_once, key_of
from asr_recipe.progress import progress
from asr_recipe.text.policy import TextConfig
from asr_recipe.text.tokenizer import Tokenizer
from asr_recipe.text.vocabulary import VocabConfig, check_coverage, extended, train_tokenizer

log = logging.getLogger(__name__)

MAX_TEXTS = 1_000_000


def prepare_vocabulary(corpus: PreparedCorpus, config: VocabConfig, policy: TextConfig, work_dir: Path) -> Tokenizer:
    """Train a tokenizer on the training text, or check `config.model` against it; keep it under `work_dir/data`."""
    existing = Tokenizer.load(Path(config.model), policy) if config.model else None
    key = key_of(corpus.training_key, (existing.key, config.extend) if existing else asdict(config), asdict(policy))
    folder = work_dir / "data" / f"vocabulary-{key}"

    def build(scratch: Path) -> None:
        texts = sample_texts(corpus.train)
        if existing:
            tokenizer = extended(existing, texts) if config.extend else existing
            check_coverage(tokenizer, texts, f"vocab.model={config.model}")
            tokenizer.save(scratch)
        else:
            train_tokenizer(texts, config, policy, scratch).write_tokens(scratch / "tokens.txt")

    built = build_once(folder, build)
    tokenizer = Tokenizer.load(next(folder.glob("bpe.model"), folder / "tokens.txt"), policy)
    log.info(f"Vocabulary of {tokenizer.size} tokens {'written to' if built else 'already done:'} {folder}")
    return tokenizer


def sample_texts(sources: list[Path], limit: int = MAX_TEXTS) -> list[str]:
    """The raw transcripts of cut manifests and Shar folders; beyond `limit`, a seeded uniform sample of them."""
    cuts = (json.loads(line) for source in sources for line in cut_lines(source))
    texts = (said.get("text") or "" for cut in cuts for said in supervisions_of(cut))
    generator = random.Random(0)
    sample: list[str] = []
    for index, text in enumerate(progress(texts, "Reading transcripts", unit=" texts")):
        if index < limit:
            sample.append(text)
        elif (slot := generator.randrange(index + 1)) < limit:
            sample[slot] = text
    return sample
