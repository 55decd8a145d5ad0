"""Reads a Hugging Face tokenizer directory, with the same precedence between its files as transformers."""

import json
import os
import re
from typing import Any, NamedTuple

from feedline.errors import InvalidArgumentError, NotFoundError
from feedline.v1.chat_pb2 import TokenizeChat
from feedline_server.fs.data_roots import DataRoots, is_url
from feedline_server.fs.directory_tree import BucketTree, LocalTree
from feedline_server.fs.file_selection import FileSelection
from feedline_server.fs.listing import Listing, find_files, get_absolute_path
from feedline_server.operators.tokenize.files import read_pinned_file
from feedline_server.plan.context import PlanContext

_TOKENIZER, _CONFIG, _SPECIAL_TOKENS = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
_TEMPLATE, _PROCESSOR_TEMPLATE = "chat_template.jinja", "chat_template.json"
_TEMPLATE_DIRECTORY, _TEMPLATE_SUFFIX = "additional_chat_templates", ".jinja"
_ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
#: The first of exactly two pre-tokenizers, Digits and ByteLevel. Parsing the file would delay the first batch.
_DIGITS_STEP = re.compile(
    rb'("pretokenizers":\s*\[)\s*\{[^{}]*"Digits"[^{}]*\},(?=\s*\{[^{}]*"ByteLevel"[^{}]*\}\s*\])'
)


class TokenizerDirectory(NamedTuple):
    tokenizer_json: bytes
    #: The source of the template for rows without tools, if there is one, and of that for rows with tools.
    template: str | None
    tool_template: str
    #: Such as eos_token. They are template variables.
    special_tokens: dict[str, str]
    #: The tokens that the configuration declares, which tokenizer.json may lack. Each has AddedToken's arguments.
    added_tokens: list[dict[str, Any]]


def read_directory(spec: TokenizeChat, context: PlanContext) -> TokenizerDirectory:
    if not spec.path:
        raise InvalidArgumentError("it has no path; give a tokenizer directory under the server's data roots")
    files = context.pin_files(lambda: _list_files(spec, context.roots))
    tokenizer_json, *contents = (read_pinned_file(file, f"file {index}", context) for index, file in enumerate(files))
    configs: dict[str, dict[str, Any]] = {_CONFIG: {}, _SPECIAL_TOKENS: {}, _PROCESSOR_TEMPLATE: {}}
    templates = {}
    for index, content in enumerate(contents, 1):
        name = os.path.basename(path := files.get_path(index))
        try:
            if name in configs:
                configs[name] = dict(json.loads(content))
            else:  # Like a file opened in text mode.
                source = content.decode("utf-8-sig").replace("\r\n", "\n")
                templates["default" if name == _TEMPLATE else name.removesuffix(_TEMPLATE_SUFFIX)] = source
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidArgumentError(f"{path} is invalid: {error}") from None
    config = configs[_CONFIG] | ({} if "added_tokens_decoder" in configs[_CONFIG] else configs[_SPECIAL_TOKENS])
    try:
        templates = templates or _get_templates(config) or _get_templates(configs[_PROCESSOR_TEMPLATE])
        tokenizer_json = _apply_tokenizer_class(tokenizer_json, config.get("tokenizer_class"))
        return TokenizerDirectory(tokenizer_json, *_select_templates(spec, templates), *_get_tokens(config))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"a JSON file in {spec.path!r} has an invalid entry: {error!r:.300}") from None


def _list_files(spec: TokenizeChat, roots: DataRoots) -> Listing:
    """tokenizer.json is first. A template file that the spec names is the only one."""
    directory = get_absolute_path(roots, spec.path).removesuffix("/" + _TOKENIZER)
    tree = BucketTree(roots) if is_url(directory) else LocalTree(roots)
    entries = dict(tree.list_entries(directory, recursive=False))
    if _TOKENIZER not in entries:
        hint = "give one of the directories in its snapshots/" if "snapshots" in entries else "download it there"
        raise NotFoundError(f"{directory} is not a directory with a {_TOKENIZER}; {hint}")
    paths = [f"{directory}/{name}" for name in (_TOKENIZER, _CONFIG, _SPECIAL_TOKENS) if name in entries]
    if spec.template.endswith(_TEMPLATE_SUFFIX):
        paths.append(spec.template)
    else:
        paths += [f"{directory}/{name}" for name in (_TEMPLATE, _PROCESSOR_TEMPLATE) if name in entries]
        if _TEMPLATE_DIRECTORY in entries:
            names = sorted(dict(tree.list_entries(parent := f"{directory}/{_TEMPLATE_DIRECTORY}", recursive=False)))
            paths += [f"{parent}/{name}" for name in names if name.endswith(_TEMPLATE_SUFFIX) and name[0] != "."]
    return find_files(roots, paths, FileSelection(is_opaque=True))


def _apply_tokenizer_class(tokenizer_json: bytes, class_name: object) -> bytes:
    """transformers loads SmolLM2's tokenizer without its Digits step, which changes the ids of spaces before digits.

    A model that is fine-tuned with transformers is also saved and served with that tokenizer.
    """
    if class_name in ("GPT2Tokenizer", "GPT2TokenizerFast"):
        return _DIGITS_STEP.sub(rb"\1", tokenizer_json, count=1)
    return tokenizer_json


def _get_templates(config: dict[str, Any]) -> dict[str, str]:
    templates = config.get("chat_template") or {}
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return {"default": templates} if isinstance(templates, str) else dict(templates)


def _select_templates(spec: TokenizeChat, templates: dict[str, str]) -> tuple[str | None, str]:
    if not templates:
        raise InvalidArgumentError(
            f"{spec.path!r} has no chat template, in {_TEMPLATE} or {_CONFIG}; download those of an instruction-tuned "
            "model, or give template= the path of a .jinja file"
        )
    if spec.template.endswith(_TEMPLATE_SUFFIX) and len(templates) == 1:
        (source,) = templates.values()
        return source, source
    for name in [spec.template] if spec.template else ["tool_use", "default"]:
        if name in templates:
            return templates.get(spec.template or "default"), templates[name]
    raise InvalidArgumentError(
        f"{spec.path!r} has no template named {spec.template or 'default'!r:.60}; give template= one of "
        f"{', '.join(map(repr, templates))}, or the path of a .jinja file"
    )


def _get_tokens(config: dict[str, Any]) -> tuple[dict[str, str], list[dict[str, Any]]]:
    """Returns the named special tokens, and all added tokens in the order of their ids."""
    extra_tokens = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    named = {name: token for name, token in config.items() if name.endswith("_token") and isinstance(token, str | dict)}
    named |= extra_tokens if isinstance(extra_tokens, dict) else {}
    special_tokens = {name: _get_content(token) for name, token in named.items()}
    declared = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    tokens = {
        token["content"]: {key: token[key] for key in _ADDED_TOKEN_FIELDS if key in token} for _, token in declared
    }
    for content in [
        *special_tokens.values(),
        *map(_get_content, extra_tokens if isinstance(extra_tokens, list) else ()),
    ]:
        tokens.setdefault(content, {"content": content, "special": True, "normalized": False})
    return special_tokens, [token for content, token in tokens.items() if content]


def _get_content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])
