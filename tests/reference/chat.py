"""tokenize_chat."""

import json

from reference.graphs import Graph, NotApplicableError, merge_origins, operator
from reference.media import make_reordered_graph
from support.chat import write_tokenizer_directory

#: The tokenizer maps each byte of these texts to its own value.
TEMPLATE = "{% for m in messages %}{{ m.role[0] + '=' + m.content + '.|' }}{% endfor %}"


@operator("tokenize_chat")
def apply_tokenize_chat(generator, graph):
    if generator.random.random() < 0.9:  # It replaces the whole graph.
        raise NotApplicableError
    skips_errors, max_length = generator.random.random() < 0.4, generator.random.choice([None, 9])
    conversations = [
        [
            {"role": role, "content": generator.random.choice(["", "x", "yz"])}
            for role in ["user", "assistant"] * turn_count
        ]
        for turn_count in [
            1,
            *generator.random.choices(range(0 if skips_errors else 1, 4), k=generator.choose_row_count()),
        ]
    ]
    graph = make_reordered_graph(generator, "chat", [*map(json.dumps, conversations)])
    if skips_errors and graph.is_infinite:
        raise NotApplicableError

    def generate_rows(epoch):
        for row in graph.rows(epoch):
            tokens, labels = [], []
            for message in json.loads(row["chat"]):
                body = f"{message['content']}.|".encode()
                tokens += [ord(message["role"][0]), ord("="), *body]
                labels += [-100, -100, *(body if message["role"] == "assistant" else [-100] * len(body))]
            if tokens:
                encoded = {"value": row["value"], "tokens": tokens[:max_length], "labels": labels[:max_length]}
                yield encoded | merge_origins([row])

    tokenizer = write_tokenizer_directory(generator.make_path(), template=TEMPLATE)
    options = {"on_error": "skip", "max_error_rate": 1} if skips_errors else {}
    return Graph(
        graph.ds.tokenize_chat(tokenizer, "chat", max_length=max_length, **options), generate_rows, graph.is_infinite
    )
