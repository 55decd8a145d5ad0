"""A reference implementation of migrations: a running pipeline of iterators, which is changed in place.

It keeps no history. Each iterator pulls rows only when it needs them, so whatever it holds is simply still there after
a change. A migration calls `drop_skipped_rows` under the old specs, changes the specs, and calls `apply_changes`.
"""

import copy
from itertools import groupby

from reference.file_sources import order_splits
from reference.randomness import derive_key, generate_random_word, permute_index


class RowIterator:
    """`read_row` returns None if there is no row now. A change may add some."""

    def list_inputs(self):
        return [self.input]

    def drop_skipped_rows(self):
        """Consumes the input rows that would be skipped before the next row."""
        self.skip_input_rows()
        for iterator in self.list_inputs():
            iterator.drop_skipped_rows()

    def skip_input_rows(self):
        pass

    def apply_changes(self):
        """Returns whether anything upstream has changed."""
        return self.input.apply_changes()

    def clone(self):
        def clone_value(value):
            if isinstance(value, RowIterator):
                return value.clone()
            return value.copy() if isinstance(value, list | set) else value

        result = copy.copy(self)
        vars(result).update({name: clone_value(value) for name, value in vars(self).items()})
        if hasattr(self, "inputs"):
            result.inputs = {key: iterator.clone() for key, iterator in self.inputs.items()}
        return result

    def peek_row(self):
        return self.clone().read_row()

    def read_rows(self, count):
        rows = []
        while len(rows) != count and (row := self.read_row()) is not None:
            rows.append(row)
        return rows


class SourceIterator(RowIterator):
    def __init__(self, source, epoch):
        self.source, self.epoch, self.rows, self.paths = source, epoch, [], set()
        self.apply_changes()

    def list_inputs(self):
        return []

    def apply_changes(self):
        added_paths = sorted(self.source.pinned_files.keys() - self.paths)
        splits = [split for path in added_paths for split in self.source.pinned_files[path]]
        self.rows += order_splits(splits, self.epoch, **self.source.options)
        self.paths.update(added_paths)
        return bool(added_paths)

    def read_row(self):
        return self.rows.pop(0) if self.rows else None


class SelectIterator(RowIterator):
    """Keeps the rows for which `get_key(index, row)` is neither None nor the key of an earlier row."""

    def __init__(self, input, get_key):
        self.input, self.get_key, self.index, self.keys = input, get_key, 0, set()

    def is_kept(self, row):
        return (key := self.get_key(self.index, row)) is not None and key not in self.keys

    def skip_input_rows(self):
        while (row := self.input.peek_row()) is not None and not self.is_kept(row):
            self.input.read_row()
            self.index += 1

    def read_row(self):
        while (row := self.input.read_row()) is not None:
            is_kept, key = self.is_kept(row), self.get_key(self.index, row)
            self.index += 1
            if is_kept:
                self.keys.add(key)
                return row
        return None


class MapIterator(RowIterator):
    def __init__(self, input, function, max_rows=None):
        self.input, self.function, self.index, self.max_rows = input, function, 0, max_rows

    def read_row(self):
        if self.index == self.max_rows or (row := self.input.read_row()) is None:
            return None
        self.index += 1
        return self.function(self.index - 1, row)


class WindowIterator(RowIterator):
    """`arrange(rows, number)` returns a window's output. The numbers begin again after a short window."""

    def __init__(self, input, size, arrange, is_eager=False):
        self.input, self.size, self.arrange, self.is_eager = input, size, arrange, is_eager
        self.number, self.pending = 0, []

    def read_window(self):
        if rows := self.input.read_rows(self.size):
            self.pending = list(self.arrange(rows, self.number))
            self.number = self.number + 1 if len(rows) == self.size else 0
        return bool(rows)

    def skip_input_rows(self):
        while not self.pending and (trial := self.clone()).read_window() and (self.is_eager or not trial.pending):
            self.read_window()

    def read_row(self):
        while not self.pending and self.read_window():
            pass
        return self.pending.pop(0) if self.pending else None


class SplitPackIterator(RowIterator):
    """`build_row` takes the segments of a pack: lists of pairs of a token and its document."""

    def __init__(self, input, length, drop_remainder, build_row):
        self.input, self.length, self.drop_remainder, self.build_row = input, length, drop_remainder, build_row
        self.tokens, self.document_count = [], 0

    def skip_input_rows(self):
        while not self.tokens and (row := self.input.peek_row()) is not None and not row["tokens"]:
            self.input.read_row()

    def fill_pack(self):
        while len(self.tokens) < self.length and (row := self.input.read_row()) is not None:
            self.document_count += 1
            self.tokens += [(self.document_count, token, row) for token in row["tokens"]]
        return len(self.tokens) >= (self.length if self.drop_remainder else 1)

    def read_row(self):
        if (self.drop_remainder and not self.clone().fill_pack()) or not self.fill_pack():
            return None
        tokens, self.tokens = self.tokens[: self.length], self.tokens[self.length :]
        return self.build_row([[item[1:] for item in group] for _, group in groupby(tokens, lambda item: item[0])])


class RepeatIterator(RowIterator):
    def __init__(self, open_input, count, epoch):
        self.open_input, self.count, self.epoch, self.pass_index = open_input, count, epoch, -1
        self.begin_pass()

    def begin_pass(self):
        self.pass_index += 1
        self.input, self.is_pass_empty = self.open_input(derive_key("repeat", self.epoch, self.pass_index)), True

    def has_next_pass(self):
        return not self.is_pass_empty and self.pass_index + 1 != self.count

    def skip_input_rows(self):
        if self.has_next_pass() and self.input.peek_row() is None:
            self.begin_pass()

    def read_row(self):
        if (row := self.input.read_row()) is None and self.has_next_pass():
            self.begin_pass()
            row = self.input.read_row()
        self.is_pass_empty &= row is None
        return row


class ConcatenateIterator(RowIterator):
    def __init__(self, inputs):
        self.inputs = dict(enumerate(inputs))
        self.queue = [*self.inputs]

    def list_inputs(self):
        return self.inputs.values()

    def skip_input_rows(self):
        while len(self.queue) > 1 and self.inputs[self.queue[0]].peek_row() is None:
            self.queue.pop(0)

    def apply_changes(self):
        changed_parts = [part for part, iterator in self.inputs.items() if iterator.apply_changes()]
        self.queue += [part for part in changed_parts if part not in self.queue]
        return bool(changed_parts)

    def read_row(self):
        while (row := self.inputs[self.queue[0]].read_row()) is None and len(self.queue) > 1:
            self.queue.pop(0)
        return row


class MixIterator(RowIterator):
    def __init__(self, mix, epoch):
        self.mix, self.epoch, self.row_count, self.slot = mix, epoch, 0, 0
        self.inputs = {name: pipeline.open(epoch) for name, pipeline in mix.all_inputs.items()}
        self.layout = mix.get_layout()

    def list_inputs(self):
        return self.inputs.values()

    def apply_changes(self):
        changes = [self.inputs[name].apply_changes() for name in self.mix.quotas if name in self.inputs]
        for name in self.mix.quotas.keys() - self.inputs.keys():
            self.inputs[name] = self.mix.all_inputs[name].open(self.epoch)
        if has_changed := any(changes) or self.layout != self.mix.get_layout():
            self.slot, self.layout = self.row_count, self.mix.get_layout()
        return has_changed

    def read_row(self):
        names = [name for name, quota in self.mix.get_quotas(self.row_count).items() for _ in range(quota)]
        exhausted_names, slot, seed = set(), self.slot, self.mix.seed
        while exhausted_names != set(names):
            round_index, offset = divmod(slot, len(names))
            order = generate_random_word(round_index, derive_key("mix rounds", seed)) % min(2**18 // len(names), 4096)
            name, slot = names[permute_index(offset, len(names), derive_key("mix", seed), order)], slot + 1
            if (row := self.inputs[name].read_row()) is not None:
                self.slot, self.row_count = slot, self.row_count + 1
                return row
            if self.mix.on_exhausted == "stop":
                break
            exhausted_names.add(name)
        return None
