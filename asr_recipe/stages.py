"""The recipe's stages. Each skips what is done, and runs or names the earlier ones that it needs."""

import gc
import logging
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asr_recipe.choices import Choices
from asr_recipe.config import Config, flatten, to_yaml
from asr_recipe.data.corpora.sources import fetch_corpus
from asr_recipe.data.feeding.augment import Augmenter
from asr_recipe.data.feeding.batch import Batch
from asr_recipe.data.feeding.feature_store import PreparedFeatures, prepare_features
from asr_recipe.data.feeding.training_set import TrainingSet, dev_batches, hours_of_speech, refuse_mostly_too_long
from asr_recipe.data.manifests.prepare import prepare_corpus
from asr_recipe.data.prepared import PreparedCorpus
from asr_recipe.data.vocabulary import prepare_vocabulary, sample_texts
from asr_recipe.errors import require
from asr_recipe.evaluate.lattice import lattice_picture
from asr_recipe.evaluate.report import ReportData, write_report
from asr_recipe.evaluate.test_sets import decode_share, results_table, score_set
from asr_recipe.files import content_key, key_of, read_json, remove, write_json, write_text
from asr_recipe.model.folder import WEIGHTS, ModelFolder
from asr_recipe.model.streaming import Chunking
from asr_recipe.recognizer import Recognizer
from asr_recipe.text.tokenizer import Tokenizer
from asr_recipe.train.average import averaged_model
from asr_recipe.train.checkpoints import latest_checkpoint, sole_writer
from asr_recipe.train.monitor import read_metrics
from asr_recipe.train.start import initial_model
from asr_recipe.train.trainer import Trainer
from asr_recipe.train.validation import validate
from asr_recipe.train.world import World, joined

log = logging.getLogger(__name__)

TITLES = ("fetch", "manifests", "features", "vocabulary", "train", "average", "decode and score", "export ONNX")
FIRST_EXPERIMENT_STAGE = 4
DEV_BATCH_SECONDS = 100
LONGEST_DEV_SECONDS = 60  # validation takes an utterance whole, in memory that grows with the square of its length
TRAINED_ON = "the training utterances and hours"
LEARNT_DEV = "the training data has changed, so the dev set that is held out of it may have been trained on"
# Training settings that a resumed run may change. All the others make it another experiment.
FREE_SETTINGS = (
    *("train.epochs", "train.max_steps", "train.stop_at", "train.batch_seconds", "train.device", "train.precision"),
    *("train.log_every", "train.validate_every", "train.checkpoint_every", "train.keep_checkpoints"),
    *("train.timeout_seconds", "train.compile", "train.graphs", "train.kernels", "data.workers", "loss.backend"),
)


class Recipe:
    def __init__(self, overrides: dict[str, str], config_dir: Path | None = None) -> None:
        self.choices = Choices(overrides, config_dir)
        self.work, self.exp = self.config.work, self.config.exp

    @property
    def config(self) -> Config:
        return self.choices.config

    def prepare(self, stages: range) -> None:
        """Those of `stages` that make data. Processes that do this at the same time share the result."""
        for stage, action in enumerate(("fetched", "corpus", "features", "tokenizer")):
            if stage in stages:
                self._announce(stage)
                getattr(self, action)
        if FIRST_EXPERIMENT_STAGE in stages:
            _ = self.training_set

    def experiment(self, stages: range) -> None:
        """Those of `stages` that write to the experiment. Under torchrun, every process calls this."""
        if stages.stop <= FIRST_EXPERIMENT_STAGE:
            return
        settings = self.config.train
        with (
            joined(settings.device, settings.timeout_seconds) as world,
            sole_writer(self.exp) if world.leads else nullcontext(),
        ):
            world.gather(None)  # nobody reads the experiment before the lock is held
            for stage, action in enumerate(
                (self._train, self._average, self._score, self._export), FIRST_EXPERIMENT_STAGE
            ):
                if stage in stages:
                    self._announce(stage)
                    action(world)

    @cached_property
    def fetched(self) -> None:
        fetch_corpus(self.config.corpus, self.work)

    @cached_property
    def corpus(self) -> PreparedCorpus:
        return prepare_corpus(self.config.corpus, self.work, self.config.features.sample_rate)

    @cached_property
    def features(self) -> PreparedFeatures:
        return prepare_features(self.corpus, self.config.features, self.config.augment.speeds, self.work)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        data, indexes = self.config.data, self.features.train
        if "data.max_seconds" not in self.choices.given and not latest_checkpoint(self.exp):
            refuse_mostly_too_long(indexes, data)
        hours, epoch_hours = np.sum([hours_of_speech(index, data) for index in indexes], 0).clip(1e-6).tolist()
        self.choices.fit_to_data(hours, epoch_hours, lambda: sample_texts(self.corpus.train))
        return prepare_vocabulary(self.corpus, self.config.vocab, self.config.text, self.work)

    @cached_property
    def training_set(self) -> TrainingSet:
        features, tokenizer, config = self.features, self.tokenizer, self.config

        def fits(feature_frames: Any, tokens: Any) -> Any:
            frames = config.model.encoder.output_frames(feature_frames)
            return (frames > 0) & (tokens <= (config.loss.max_tokens(frames) if config.model.transducer else frames))

        return TrainingSet(self.corpus, features, tokenizer, config.data, config.augment, self.work, fits)

    def _train(self, world: World) -> None:
        data, config, checkpoint = self.training_set, self.config, latest_checkpoint(self.exp)
        groups = {
            name: asdict(config)[name] for name in ("seed", "model", "loss", "schedule", "augment", "data", "train")
        }
        identity = {key: value for key, value in flatten(groups) if key not in FREE_SETTINGS} | {
            "text": asdict(config.text),
            "finetune.freeze": config.finetune.freeze,
            "the vocabulary (vocab.*)": self.tokenizer.key,
            "the training data or noise (corpus.*, features.*)": data.key,
            TRAINED_ON: self.corpus.training_amounts(),
        }
        source = config.finetune.model and Path(config.finetune.model) / WEIGHTS
        if not source or source.is_file():  # a run can go on after its source model is gone
            identity["the weights of finetune.model"] = source and content_key(source)
        if checkpoint:
            checkpoint.require_same_experiment(identity)
            step = checkpoint.progress.step
            planned = checkpoint.progress.steps_for(config.train.epochs, config.train.max_steps)
            if step >= min(planned, config.train.stop_at or planned):
                log.info(f"Training already done up to step {step} of {planned}")
                if step > planned:
                    log.warning("The later stages use that longer run. For a shorter one, set another exp_dir")
                return
            log.info(f"Training resumed from step {step}")
            model = ModelFolder.load(checkpoint.folder)
        else:
            model = ModelFolder(initial_model(config, self.tokenizer, data), self.tokenizer, self.corpus.sample_rate)
        if not config.model.causal:
            log.info("This model will not stream. For one that does, set model.causal=true")
        if world.leads:
            self.choices.store()
            write_text(self.exp / "config.yaml", to_yaml(config))
        Trainer(config, model, checkpoint, data, lambda: self._dev(model, world), self.exp, identity, world).run()
        gc.collect()
        torch.cuda.empty_cache()  # decoding has other shapes, and its libraries need memory outside this cache

    def _average(self, world: World, only_if_stale: bool = False) -> None:
        """With `only_if_stale`, a model that was averaged with other settings, or put there by hand, stays
        unless the user names such settings now.
        """
        checkpoint, target = latest_checkpoint(self.exp), self.exp / "model"
        if only_if_stale and target.is_dir() and not checkpoint:
            return
        require(checkpoint, f"{self.exp} has no checkpoint: train first (--stage 4), or set exp_dir")
        assert checkpoint is not None
        source = content_key(checkpoint.folder / WEIGHTS)
        key = f"{source} {key_of(asdict(self.config.average))}"
        only_if_stale = only_if_stale and not any(name.startswith("average.") for name in self.choices.overrides)
        if self.config.average.search and not only_if_stale:
            require(not self._dev_may_be_learnt(), f"average.search needs corpus.dev: {LEARNT_DEV}")
            key += key_of([self.corpus.digests[manifest] for manifest in self.corpus.dev.values()])
        if self._done(world, "model", source if only_if_stale else key, target, quiet=only_if_stale):
            return

        def dev_error_rate(model: ModelFolder) -> float:
            augmenter = Augmenter(self.config.augment, model.sample_rate, world.device)
            values = validate(model, self.config.loss, self._dev(model, world), augmenter, world)
            require(values, f"average.search needs dev utterances of at most {self._longest_dev:g} s")
            return values["dev/wer"]

        model = averaged_model(checkpoint, self.config.average, dev_error_rate)
        if world.leads:
            self._mark_done("model", "")
            model.save(target)
            self._mark_done("model", key)
            log.info(f"Wrote {target}: {model.origin}")
        world.gather(None)

    def _score(self, world: World) -> None:
        self._average(world, only_if_stale=True)
        corpus, decode, results_file = self.corpus, self.config.decode, self.exp / "results.json"
        manifests = corpus.test | corpus.dev
        if self._dev_may_be_learnt():
            require(corpus.test, f"set corpus.test or corpus.dev: {LEARNT_DEV}")
            log.warning(f"Scoring no dev set without corpus.dev: {LEARNT_DEV}")
            manifests = corpus.test
        used = decode.hotwords, decode.lm, decode.align_model and f"{decode.align_model}/{WEIGHTS}"
        user_files = [content_key(Path(path)) for path in used if path]
        key = key_of(self._model_key(), corpus.key, asdict(decode), user_files)
        if not self._done(world, "results", key, results_file, self.exp / "report.html"):
            recognizer = Recognizer.load(self.exp / "model", world.device)
            aligner = Recognizer.load(decode.align_model, world.device) if decode.align_model else None
            runs = decode.runs(recognizer.model.config)
            shares = {
                name: world.gather(decode_share(recognizer, manifest, runs, world.rank, world.size, aligner))
                for name, manifest in manifests.items()
            }
            if not world.leads:
                return
            earlier = read_json(results_file) if "results" in self._stamps() and results_file.exists() else {}
            for name, methods in earlier.items():
                for file in "reference", *methods:  # only our own files: exp_dir may be a folder of the user's
                    remove(self.exp / "transcripts" / name / f"{file}.txt")
            self._mark_done("results", "")
            sets = [
                score_set(
                    name, [each for share in decoded for each in share], runs, recognizer, self.exp / "transcripts"
                )
                for name, decoded in shares.items()
            ]
            picture = lattice_picture(recognizer, next(iter(manifests.values())), self.config.loss.prune_range)
            title = "/".join(self.exp.parts[-2:])
            write_report(
                self.exp / "report.html", ReportData(title, sets, corpus.missing_parts, read_metrics(self.exp), picture)
            )
            write_json(results_file, results_table(sets, runs, recognizer))
            self._mark_done("results", key)
        for name, methods in read_json(results_file).items():
            for method, result in methods.items():
                log.info(f"{name:12} {method:24} WER {result['wer']:6.2f}%  CER {result['cer']:6.2f}%")
        if corpus.missing_parts:
            log.warning(f"These results are of a partial corpus. Missing: {', '.join(corpus.missing_parts)}")
        log.info(f"Results: {results_file}; report: {self.exp / 'report.html'}")

    def _export(self, world: World) -> None:
        self._average(world, only_if_stale=True)
        chunk = self.config.decode.chunks[0]
        key = key_of(self._model_key(), chunk)
        if not self._done(world, "onnx", key, self.exp / "onnx") and world.leads:
            from asr_recipe.export.onnx import export_obstacle, export_onnx  # only this stage imports onnx

            model = ModelFolder.load(self.exp / "model")
            if obstacle := export_obstacle(model.model.config):
                log.info(f"Skipped: {obstacle}")
                return
            self._mark_done("onnx", "")
            export_onnx(model, self.exp / "onnx", Chunking(*chunk) if model.model.config.causal else None)
            self._mark_done("onnx", key)

    def _dev(self, model: ModelFolder, world: World) -> Iterable[Batch]:
        share = world.rank, world.size
        return dev_batches(self.corpus, self.features, model.tokenizer, DEV_BATCH_SECONDS, *share, self._longest_dev)

    def _dev_may_be_learnt(self) -> bool:
        checkpoint, now = latest_checkpoint(self.exp), self.corpus.training_amounts()
        return bool(checkpoint and checkpoint.identity.get(TRAINED_ON, now) != now and self.corpus.dev_is_held_out())

    @cached_property
    def _longest_dev(self) -> float:
        limit = max(self.config.data.max_seconds, LONGEST_DEV_SECONDS)
        if count := sum(int((index.seconds > limit).sum()) for index in self.features.dev.values()):
            log.warning(f"Validation leaves out {count} dev utterance(s) of over {limit:g} s; stage 6 scores them")
        return limit

    def _model_key(self) -> str:
        return key_of([content_key(file) for file in sorted((self.exp / "model").iterdir()) if file.is_file()])

    def _stamps(self) -> dict[str, str]:
        """What each output of the experiment was made from."""
        return read_json(self.exp / ".stamps.json") if (self.exp / ".stamps.json").exists() else {}

    def _done(self, world: World, name: str, key: str, *outputs: Path, quiet: bool = False) -> bool:
        stamps = self._stamps()
        done = world.gather(stamps.get(name, "").startswith(key) and all(path.exists() for path in outputs))[0]
        if done and not quiet:
            log.info(f"Already done: {outputs[0]}")
        return done

    def _mark_done(self, name: str, key: str) -> None:
        """An empty key goes before each write, so that a new output is never left under the old one's stamp."""
        write_json(self.exp / ".stamps.json", self._stamps() | {name: key})

    @staticmethod
    def _announce(stage: int) -> None:
        log.info(f"== Stage {stage}: {TITLES[stage]}")
