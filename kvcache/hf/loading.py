"""A model and its tokenizer from a hub name or a folder, for the command line."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import huggingface_hub.utils
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from kvcache.errors import InputError, KVCacheError, summary
from kvcache.geometry import checked_device, slow_in_16_bits
from kvcache.hf import configs, families, models

_SEAM = "\0"  # where a text is cut, to be tokenized in parts


def quieten(show_downloads: bool) -> None:
    """Turns off transformers' logs and progress bars, for the whole process."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.logging.set_verbosity_error()
    if show_downloads:
        huggingface_hub.utils.enable_progress_bars()


class Checkpoint:
    """It opens the small files first, so that a mistake shows before the weights are downloaded."""

    def __init__(self, name: str) -> None:
        if (folder := configs.local_path(name)) and not (folder / "config.json").is_file():
            raise InputError(f"{name} is not a folder with a config.json. Give a model's folder, or its hub name.")
        self.name = str(folder or name)
        with self._loading("the model"):
            config = AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        families.check_family(config)
        self.trained_length = models.trained_length(config)
        with self._loading("the tokenizer of"):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)

    def encode(self, text: str, raw: bool) -> list[int]:
        """The ids of `text` as it is, or as a user's turn in the model's chat template."""
        return self._ids([text], special=True) if raw else self.encode_chat([{"role": "user", "content": text}])

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """The ids of a chat, up to where the model's next turn begins. Only the template's control tokens count."""
        if not self.tokenizer.chat_template:
            raise InputError(f"{self.name} has no chat template. Add --raw to `generate`, to have it continue a text.")
        messages = [message | {"content": self._disarmed(message["content"])} for message in messages]
        with self._loading("the chat template of"):
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self._ids(text.split(_SEAM), special=False)

    def _disarmed(self, text: str) -> str:
        """With a seam in each control token, or a document that quotes `<|im_end|>` would end its own turn."""
        for token in self.tokenizer.added_tokens_decoder.values():
            if token.special:
                text = text.replace(token.content, token.content[0] + _SEAM + token.content[1:])
        return text

    def _ids(self, parts: list[str], special: bool) -> list[int]:
        if not (ids := [each for part in parts for each in self.tokenizer.encode(part, add_special_tokens=special)]):
            raise InputError(f"The tokenizer of {self.name} makes no tokens of the prompt. Check its tokenizer files.")
        return ids

    def load(self, device: str | None, dtype: str) -> Any:
        """The model, on the GPU if there is one and no device is named."""
        target = checked_device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        if dtype == "auto" and slow_in_16_bits(target):
            dtype = "float32"
        with self._loading("the weights of"):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.name, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
        model, found = loaded
        if missing := sorted(found["missing_keys"]):  # transformers fills these with random numbers
            raise InputError(f"{self.name} lacks {len(missing)} weights, such as {missing[0]}. Use a whole checkpoint.")
        return model.to(target)

    @contextmanager
    def _loading(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub, JSON, Jinja, tokenizers and safetensors each raise their own kinds
            cause = summary(error).rstrip(".")
            if isinstance(error.__context__, json.JSONDecodeError | UnicodeDecodeError):  # transformers hides where
                cause += f" ({summary(error.__context__)})"
            raise KVCacheError(
                f"Cannot load {what} {self.name!r}: {cause}.\n"
                "Check the hub name or the folder's files. A gated model needs `hf auth login`."
            ) from error
