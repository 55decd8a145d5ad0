"""Random pipelines around a mix, and random changes to them. running_pipelines.py computes their rows."""

import itertools
import json
import math
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
from reference import running_pipelines as running
from reference.core_operators import iterate_windows, make_batches
from reference.graphs import ORIGINS, merge_origins
from reference.media import assign_buckets, build_pack_row, pack_best_fit
from reference.randomness import derive_key, permute_index
from support.media import VOCABULARY, build_small_tokenizer

PAD = -7


class Pipeline(NamedTuple):
    #: Returns the Dataset of the current specs, and pins their files.
    build: Callable[[], fl.Dataset]
    #: Takes an epoch, and returns a RowIterator.
    open: Callable[[int], running.RowIterator]

    def extend(self, add_node, create_iterator):
        """`create_iterator` takes the input's iterator and the epoch."""
        return Pipeline(lambda: add_node(self.build()), lambda epoch: create_iterator(self.open(epoch), epoch))


class FileSource:
    """A directory of Parquet or JSON Lines files. Every `id` and every token occurs once in all of a test's files."""

    def __init__(self, generator, directory, format, options, is_cached):
        self.is_cached = is_cached
        self.generator, self.directory, self.format, self.options = generator, directory, format, options
        self.files, self.pinned_files = {}, {}
        directory.mkdir()
        self.add_file(min_rows=4)
        self.initial_paths = {*self.files}

    def add_file(self, min_rows=1):
        random = self.generator.random
        # Half of the names sort last, like a daily partition.
        name = random.choice([f"z{len(self.files):02}", f"{random.randrange(100):02}-{len(self.files)}"])
        name = f"z{len(self.files):02}" if self.is_cached else name  # A cache accepts no other.
        path, rows = self.directory / f"{name}.{self.format}", []
        for row_id in itertools.islice(self.generator.ids, random.randint(min_rows, 7)):
            token_count = random.choice([0, 1, 1, 2, 3, 4, 5, 9]) if len(rows) > 3 else random.randint(1, 4)
            tokens = [10 * row_id + index for index in range(token_count)]
            rows.append(
                {"id": row_id, "key": random.randrange(40), "text": random.choice(["a", "of"]), "tokens": tokens}
            )
        if self.format == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=3)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        rows = [row | {ORIGINS: [(str(path), index)]} for index, row in enumerate(rows)]
        self.files[path] = list(iterate_windows(rows, 3 if self.format == "parquet" else None))

    def build(self):
        self.pinned_files = dict(self.files)
        return getattr(fl, f"read_{self.format}")(self.directory, **self.options)


class Mix:
    """With one input, the spec has no mix."""

    def __init__(self, seed, on_exhausted, has_names):
        self.seed, self.on_exhausted, self.has_names = seed, on_exhausted, has_names
        #: `all_inputs` includes the removed inputs, which `quotas` lacks.
        self.all_inputs, self.quotas, self.schedule = {}, {}, {}

    def get_quotas(self, row):
        quotas = self.schedule.get(max((start for start in self.schedule if start <= row), default=0), self.quotas)
        return {name: quotas[name] // math.gcd(*quotas.values()) for name in self.quotas if quotas[name]}

    def get_layout(self):
        return len(self.quotas) > 1, [*self.get_quotas(0).items()]

    def build(self):
        inputs = {name: self.all_inputs[name].build() for name in self.quotas}
        if len(inputs) == 1:
            return next(iter(inputs.values()))

        def convert(values):
            return values if self.has_names else [values[name] for name in inputs]

        schedule = {start: convert(quotas) for start, quotas in self.schedule.items()}
        options = {"schedule": schedule, "seed": self.seed, "on_exhausted": self.on_exhausted}
        return fl.mix(convert(inputs), convert(self.quotas), **options)


class PipelineGenerator:
    """With `is_lossless`, the pipeline is finite, and has no node that drops or repeats a token within a pass."""

    def __init__(self, random, directory, is_lossless=False):
        self.random, self.directory, self.is_lossless = random, directory, is_lossless
        self.ids, self.sources = itertools.count(), []
        self.format = random.choice(["parquet", "jsonl", None])
        self.packs_each_input = random.random() < 0.3
        self.pass_count = random.choice([1, 2] if is_lossless else [1, 1, 2, None, None])
        on_exhausted = "continue" if is_lossless else random.choice(["stop", "stop", "continue"])
        self.mix = Mix(random.randrange(3), on_exhausted, has_names=random.random() < 0.6)
        self.is_batchable = True
        for _ in range(random.randint(1, 3)):
            self.add_input()
        self.change_weights()
        self.pipeline = self.add_consumers(Pipeline(self.mix.build, lambda epoch: running.MixIterator(self.mix, epoch)))

    def change_randomly(self):
        changes = [self.change_weights, self.add_input, self.remove_input, self.restore_input, *[self.add_files] * 2]
        # A mix is only added or removed around an input that stays, so its inputs change once per migration.
        self.random.choice(changes)()
        if self.random.random() < 0.3:
            self.random.choice([self.add_files, self.change_weights])()

    def forget_removed_inputs(self):
        self.mix.all_inputs = {name: self.mix.all_inputs[name] for name in self.mix.quotas}

    def change_weights(self):
        random, names = self.random, self.random.sample([*self.mix.quotas], len(self.mix.quotas))

        def choose_quotas():
            return {name: random.choice([0, 1, 1, 2, 5]) for name in names} | {
                random.choice(names): random.randint(1, 3)
            }

        self.mix.quotas = choose_quotas()
        starts = random.sample(range(1, 60), random.choice([0, 0, 3])) if self.mix.on_exhausted == "stop" else ()
        self.mix.schedule = {start: choose_quotas() for start in starts}

    def set_quota(self, name, quota):
        for quotas in (self.mix.quotas, *self.mix.schedule.values()):
            quotas[name] = quota

    def add_input(self):
        self.mix.all_inputs[name := f"input{len(self.sources)}"] = self.generate_input()
        self.set_quota(name, self.random.randint(1, 3))

    def remove_input(self):
        if len(self.mix.quotas) > 1:
            del self.mix.quotas[self.random.choice([name for name, quota in self.mix.quotas.items() if quota])]
            self.change_weights()

    def restore_input(self):
        for name in sorted(self.mix.all_inputs.keys() - self.mix.quotas.keys())[:1]:
            self.set_quota(name, self.random.randint(1, 3))

    def add_files(self):
        for source in self.random.choices(self.sources, k=self.random.randint(1, 3)):
            source.add_file()

    def generate_source(self):
        random, options = self.random, {"interleave": self.random.choice([1, 1, 2])}
        if random.random() < 0.4:
            options |= {"shuffle_parts": True, "reshuffle": True}
        if is_cached := random.random() < 0.25:
            options = {}
        format = self.format or random.choice(["parquet", "jsonl"])
        source = FileSource(self, self.directory / f"source{len(self.sources)}", format, options, is_cached)
        self.sources.append(source)
        pipeline = Pipeline(source.build, lambda epoch: running.SourceIterator(source, epoch))
        if is_cached and not self.is_lossless and random.random() < 0.5:
            pipeline = self.add_selection(pipeline, "filter")
        return pipeline.extend(fl.Dataset.cache, lambda rows, _: rows) if is_cached else pipeline

    def generate_input(self):
        pipeline, random = self.generate_source(), self.random
        if random.random() < 0.2:
            first, second = pipeline, self.generate_source()
            pipeline = Pipeline(
                lambda: first.build().concatenate(second.build()),
                lambda epoch: running.ConcatenateIterator([first.open(epoch), second.open(epoch)]),
            )
        selection = None if self.is_lossless else random.choice([None, None, "filter", "skip", "shard"])
        pipeline = self.add_selection(pipeline, selection) if selection else pipeline
        if random.random() < 0.6:
            pipeline = self.add_shuffle(pipeline, None if selection != "filter" and random.random() < 0.6 else 4)
        pipeline = self.add_pack(pipeline) if self.packs_each_input else pipeline
        return pipeline if self.pass_count == 1 else self.add_repeat(pipeline, self.pass_count)

    def add_consumers(self, pipeline):
        random, is_finite = self.random, self.pass_count is not None
        if random.random() < 0.5:
            pipeline = self.add_shuffle(pipeline, random.choice([2, 5, 16]))
        if not self.packs_each_input:
            for kind in () if self.is_lossless else ("filter", "unique")[: 1 + is_finite]:
                pipeline = self.add_selection(pipeline, kind) if random.random() < 0.3 else pipeline
            pipeline = self.add_tokenize(pipeline) if random.random() < 0.3 else pipeline
            add_node = random.choice([*[self.add_pack] * 3, self.add_bucket, self.add_batch, self.add_unbatch, None])
            pipeline = add_node(pipeline) if add_node else pipeline
        if random.random() < 0.2:
            pipeline = self.add_shuffle(pipeline, 3)
        if is_finite and not self.is_lossless and random.random() < 0.3:
            pipeline = self.add_repeat(pipeline, random.choice([3, None]))
        if self.is_lossless or random.random() < 0.7:
            return pipeline
        return pipeline.extend(
            lambda ds: ds.enumerate("number").take(45),
            lambda rows, _: running.MapIterator(rows, lambda index, row: row | {"number": index}, max_rows=45),
        )

    def add_selection(self, pipeline, kind):
        add_node, get_key = {
            "filter": (lambda ds: ds.filter("id % 3 != 1"), lambda index, row: index if row["id"] % 3 != 1 else None),
            "skip": (lambda ds: ds.skip(1), lambda index, row: index or None),
            "shard": (lambda ds: ds.shard(2, 1), lambda index, row: index if index % 2 else None),
            "unique": (lambda ds: ds.unique("key"), lambda index, row: row["key"]),
        }[kind]
        return pipeline.extend(add_node, lambda rows, _: running.SelectIterator(rows, get_key))

    def add_shuffle(self, pipeline, window):
        def create_iterator(rows, epoch):
            def arrange(group, number):
                key = derive_key("shuffle", 1, epoch)
                return (group[permute_index(index, len(group), key, number)] for index in range(len(group)))

            return running.WindowIterator(rows, window, arrange)

        return pipeline.extend(lambda ds: ds.shuffle(seed=1, window=window, reshuffle=True), create_iterator)

    def add_repeat(self, pipeline, count):
        return Pipeline(
            lambda: pipeline.build().repeat(count), lambda epoch: running.RepeatIterator(pipeline.open, count, epoch)
        )

    def add_tokenize(self, pipeline):
        build_small_tokenizer().save(path := str(self.directory / "tokenizer.json"))

        def tokenize_row(_, row):
            return {name: value for name, value in row.items() if name != "text"} | {"words": [VOCABULARY[row["text"]]]}

        return pipeline.extend(
            lambda ds: ds.tokenize(path, output="words"), lambda rows, _: running.MapIterator(rows, tokenize_row)
        )

    def add_pack(self, pipeline):
        def build_row(segments):
            tokens = [[token for token, _ in segment] for segment in segments]
            return build_pack_row("tokens", tokens, 6, PAD) | merge_origins([segment[0][1] for segment in segments])

        if self.random.random() < 0.6:
            drop_remainder = not self.is_lossless and self.pass_count is not None and self.random.random() < 0.3
            return pipeline.extend(
                lambda ds: ds.pack("tokens", 6, pad=PAD, drop_remainder=drop_remainder),
                lambda rows, _: running.SplitPackIterator(rows, 6, drop_remainder, build_row),
            )
        window = self.random.choice([1, 3, 7])
        on_overlong = "split" if self.is_lossless else self.random.choice(["split", "drop"])

        def arrange(rows, _):
            documents = [[(token, row) for token in row["tokens"]] for row in rows]
            return map(build_row, pack_best_fit(documents, 6, window, on_overlong))

        return pipeline.extend(
            lambda ds: ds.pack("tokens", 6, pad=PAD, mode="best_fit", window=window, on_overlong=on_overlong),
            lambda rows, _: running.WindowIterator(rows, window, arrange),
        )

    def add_bucket(self, pipeline):
        self.is_batchable = False

        def arrange(rows, _):
            for members in assign_buckets(rows, "tokens", 2, 10**9, [], "id"):
                (batch,) = make_batches([row for _, row in members], 2)
                lengths = batch["tokens_length"] = [*map(len, batch["tokens"])]
                yield batch | {"tokens": [cell + [PAD] * (max(lengths) - len(cell)) for cell in batch["tokens"]]}

        return pipeline.extend(
            lambda ds: ds.bucket("tokens", 2, window=7, pad={"tokens": PAD}),
            lambda rows, _: running.WindowIterator(rows, 7, arrange),
        )

    def add_batch(self, pipeline):
        self.is_batchable, drop_remainder = False, not self.is_lossless and self.random.random() < 0.4

        def arrange(rows, _):
            batches = make_batches(rows, 3, drop_remainder)
            return ({"tokens": batch["tokens"], ORIGINS: batch[ORIGINS]} for batch in batches)

        return pipeline.extend(
            lambda ds: ds.batch(3, drop_remainder=drop_remainder).select("tokens"),
            lambda rows, _: running.WindowIterator(rows, 3, arrange),
        )

    def add_unbatch(self, pipeline):
        def arrange(rows, _):
            return (rows[0] | {"tokens": token} for token in rows[0]["tokens"])

        return pipeline.extend(
            lambda ds: ds.unbatch("tokens"), lambda rows, _: running.WindowIterator(rows, 1, arrange, is_eager=True)
        )
