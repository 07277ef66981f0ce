"""A checkpoint's chat template: messages to token ids."""

import functools
import itertools
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta

from glm_jax.checkpoint.files import read_json
from glm_jax.errors import SetupError
from serving.errors import RequestError, invalid
from serving.text.parser import opens_reasoning
from serving.text.sandbox import make_sandbox
from serving.text.vocabulary import MOST_TOKENS, Overlong, Vocabulary

LOW_EFFORTS = ("minimal", "low", "medium", "high")  # From the lowest up.


class ChatTemplate:
    """Only the template can write a control token.

    A spelling inside a message is swapped for a placeholder while the template runs, and comes back as plain text.
    `tool_source` is for the checkpoints that have a second template, for conversations with tools.
    """

    def __init__(
        self,
        source: str,
        vocabulary: Vocabulary,
        named_tokens: Mapping[str, str] | None = None,
        tool_source: str | None = None,
    ) -> None:
        sandbox = make_sandbox()
        tool_source = tool_source or source
        try:
            self._template = sandbox.from_string(source, dict(named_tokens or {}))
            self._tool_template = sandbox.from_string(tool_source, dict(named_tokens or {}))
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"the chat template is not valid, at line {error.lineno}: {error.message}"
            ) from error
        self.takes_tools = "tools" in jinja2.meta.find_undeclared_variables(
            sandbox.parse(tool_source)
        )
        self._vocabulary = vocabulary
        # Digits pass unchanged through every filter, and no message can guess these.
        self._mark = str(10**40 + secrets.randbelow(10**40))
        self._placeholder = re.compile(rf"{self._mark}(\d{{10}})")

    def encode(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        variables = self._hide(
            {**defaults, **options, "messages": list(messages)}, itertools.count(1)
        )
        template = self._tool_template if variables["tools"] else self._template
        try:
            rendered = template.render(variables)
        except (
            Exception
        ) as error:  # A template is a program: a message that it did not expect can raise anything.
            raise invalid(f"the chat template cannot render these messages: {error}") from error
        parts = self._vocabulary.control_pattern.split(rendered)
        prompt, *texts = self._vocabulary.encode_plain([self._reveal(text) for text in parts[::2]])
        for control, text in zip(parts[1::2], texts, strict=True):
            prompt += [self._vocabulary.control[control], *text]
        return prompt

    @functools.cached_property
    def always_thinks(self) -> bool:
        """As GLM-5.3's does, which ignores `enable_thinking`."""
        return opens_reasoning(self._vocabulary, self._probe(enable_thinking=False))

    @functools.cached_property
    def lowest_effort(self) -> str | None:
        """The lowest level that the template knows. GLM's read one that they do not know as their highest."""
        unknown = self._probe(reasoning_effort="no such level")
        known = (
            level
            for level in LOW_EFFORTS
            if self._probe(reasoning_effort=level) not in ([], unknown)
        )
        return next(known, None)

    def _probe(self, **options: Any) -> list[int]:
        """The prompt of a short conversation, or an empty one if the template refuses the options."""
        try:
            return self.encode(
                [{"role": "user", "content": "Hi"}], **{"enable_thinking": True} | options
            )
        except RequestError:
            return []

    def _hide(self, value: Any, counter: Iterator[int]) -> Any:
        """`counter` counts the placeholders, which are far longer than what they stand for."""

        def placeholder(match: re.Match[str]) -> str:
            count = next(counter)
            if count > MOST_TOKENS:
                raise Overlong(count)
            return f"{self._mark}{self._vocabulary.control[match[0]]:010}"

        if isinstance(value, str) and value != "":
            return self._vocabulary.control_pattern.sub(placeholder, value)
        if isinstance(value, Mapping):
            return {
                self._hide(name, counter): self._hide(item, counter) for name, item in value.items()
            }
        return [self._hide(item, counter) for item in value] if isinstance(value, list) else value

    def _reveal(self, text: str) -> str:
        return self._placeholder.sub(lambda match: self._vocabulary.name(int(match[1])), text)


def read_template(folder: Path, vocabulary: Vocabulary) -> ChatTemplate | None:
    """From where transformers looks: the template files, or else tokenizer_config.json. A base model has none."""
    config = _read_optional(folder / "tokenizer_config.json")
    sources = _sources_in_files(folder) or _sources_in_config(config.get("chat_template"))
    source = sources.get("default") or sources.get("tool_use")
    if not source:
        return None
    return ChatTemplate(source, vocabulary, _named_tokens(folder, config), sources.get("tool_use"))


def _sources_in_files(folder: Path) -> dict[str, str]:
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files.setdefault("default", folder / "chat_template.jinja")
    sources = {}
    for name, file in files.items():
        try:
            sources[name] = file.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise SetupError(f"cannot read {file}: {error}") from error
    return sources


def _sources_in_config(entry: Any) -> dict[str, str]:
    if isinstance(entry, list) and all(isinstance(each, dict) for each in entry):
        entry = {str(each.get("name")): each.get("template") for each in entry}
    sources = entry if isinstance(entry, dict) else {"default": entry or ""}
    if not all(isinstance(source, str) for source in sources.values()):
        raise SetupError(
            "chat_template in tokenizer_config.json is neither a text nor a list of named templates"
        )
    return sources


def _named_tokens(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """`eos_token` and the like, which a template may use as variables."""
    if "added_tokens_decoder" not in config:  # The older layout, which has a file for them.
        config = config | _read_optional(folder / "special_tokens_map.json")
    tokens = {name: token for name, token in config.items() if name.endswith("_token")}
    if isinstance(config.get("extra_special_tokens"), dict):
        tokens |= config["extra_special_tokens"]
    return {
        name: token.get("content", "") if isinstance(token, dict) else token
        for name, token in tokens.items()
        if isinstance(token, str | dict)
    }


def _read_optional(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}
