"""A checkpoint's chat template: messages to token ids."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from glm_jax.checkpoint.files import read_json
from glm_jax.errors import SetupError
from serving.errors import invalid
from serving.text.vocabulary import Vocabulary


class ChatTemplate:
    """Only the template can write a control token.

    A spelling inside a message is swapped for a placeholder while the template runs, and comes back as plain text.
    """

    def __init__(self, source: str, vocabulary: Vocabulary, named_tokens: Mapping[str, str] | None = None) -> None:
        # The settings and helpers of transformers' environment, for which templates are written.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        helpers = {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = sandbox.from_string(source, {**helpers, **(named_tokens or {})})
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"the chat template is not valid, at line {error.lineno}: {error.message}") from error
        self.takes_tools = "tools" in jinja2.meta.find_undeclared_variables(sandbox.parse(source))
        self._vocabulary = vocabulary
        # Digits pass unchanged through every filter, and no message can guess these.
        self._mark = str(10**40 + secrets.randbelow(10**40))
        self._placeholder = re.compile(rf"{self._mark}(\d{{10}})")

    def encode(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
        variables = self._hide({"add_generation_prompt": True, **options, "messages": list(messages)})
        try:
            rendered = self._template.render(variables)
        except Exception as error:  # A template is a program: a message that it did not expect can raise anything.
            raise invalid(f"the chat template cannot render these messages: {error}") from error
        parts = self._vocabulary.control_pattern.split(rendered)
        prompt, *texts = self._vocabulary.encode_plain([self._reveal(text) for text in parts[::2]])
        for control, text in zip(parts[1::2], texts, strict=True):
            prompt += [self._vocabulary.control[control], *text]
        return prompt

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str):
            ids = self._vocabulary.control
            return self._vocabulary.control_pattern.sub(lambda match: f"{self._mark}{ids[match[0]]:010}", value)
        if isinstance(value, Mapping):
            return {self._hide(name): self._hide(item) for name, item in value.items()}
        return [self._hide(item) for item in value] if isinstance(value, list) else value

    def _reveal(self, text: str) -> str:
        return self._placeholder.sub(lambda match: self._vocabulary.name(int(match[1])), text)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def read_template(folder: Path, vocabulary: Vocabulary) -> ChatTemplate | None:
    """From chat_template.jinja, or else tokenizer_config.json. A base model has none."""
    file, config_file = folder / "chat_template.jinja", folder / "tokenizer_config.json"
    config = read_json(config_file) if config_file.exists() else {}
    try:
        source = file.read_text("utf-8-sig") if file.exists() else config.get("chat_template")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read {file}: {error}") from error
    if isinstance(source, list):
        source = next((entry.get("template") for entry in source if entry.get("name") == "default"), None)
    named_tokens = {
        name: token.get("content", "") if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    return ChatTemplate(source, vocabulary, named_tokens) if source else None
