"""A checkpoint's tokenizer, chat template and stop tokens."""

import datetime
from pathlib import Path
from typing import Any

from examples.llama.checkpoint import read_json


class Text:
    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        def optional(name: str) -> dict[str, Any]:
            return read_json(folder / name) if (folder / name).exists() else {}

        source = (folder / "tokenizer.json").read_text("utf-8-sig")
        self.tokenizer = Tokenizer.from_str(source).compile()
        self._settings = optional("tokenizer_config.json")
        self._template = self._settings.get("chat_template")
        if (path := folder / "chat_template.jinja").exists():
            self._template = path.read_text("utf-8-sig")
        elif isinstance(self._template, list):
            self._template = {t["name"]: t["template"] for t in self._template}.get("default")
        stops = (optional("config.json") | optional("generation_config.json")).get("eos_token_id")
        self.stops = set(stops if isinstance(stops, list) else [stops])

    def encode(self, prompt: str, as_chat: bool) -> list[int]:
        """Without a chat template, the prompt is a text to continue."""
        if not (as_chat and self._template):
            return list(self.tokenizer.encode(prompt).ids)
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        names = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token")
        }
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        chat = environment.from_string(self._template).render(
            messages=[{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            strftime_now=datetime.datetime.now().strftime,
            **names,
        )
        return list(self.tokenizer.encode(chat, add_special_tokens=False).ids)
