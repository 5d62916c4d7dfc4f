"""A hybrid model's linear-attention layers. They are transformers' own, and this makes them follow the cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvcache.errors import UnsupportedError


class Recurrent:
    """A *state* is two tensors for each layer: the convolution's last inputs, then the recurrence's matrix.

    The stock layers make new tensors at a first pass, a reorder or a crop. Here those are copied back to where the
    old ones were, so that a captured step stays valid. `epoch` rises when that cannot be done.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self._state: list[Tensor] = []
        self._backup: list[Tensor] = []
        self._recording: dict[str, int] | None = None  # the keywords that began it
        self._depth = 0  # the tokens that a crop can undo
        self.epoch = 0

    def __bool__(self) -> bool:
        return bool(self._layers)

    @property
    def recording(self) -> bool:
        """Whether the layers keep their past for a crop. They do that in Python, so such a step cannot be replayed."""
        return self._recording is not None

    def read(self) -> list[Tensor]:
        """Nothing, if the layers have seen no token. The tensors may be the layers' own."""
        state = []
        for layer in self._layers:
            if not layer.has_previous_state[0]:
                return []
            inputs = layer.conv_states[0]
            if missing := layer.conv_kernel_size[0] - inputs.shape[-1]:  # a recording layer keeps all that it saw
                inputs = torch.nn.functional.pad(inputs, (missing, 0))
            state += [inputs, layer.recurrent_states[0]]
        return state

    def write(self, state: Sequence[Tensor]) -> None:
        """Takes a copy of `state`, and forgets the past."""
        if state:
            self._fit(state)
            _copy([each.detach_() for each in self._state], state)
        for index, layer in enumerate(self._layers):
            _leave_inference_mode(layer)
            for flags in (layer.has_previous_state, layer.is_conv_states_initialized):
                flags[0] = layer.is_recurrent_states_initialized[0] = bool(state)
            if state:
                layer.conv_states[0], layer.recurrent_states[0] = inputs, _ = self._state[2 * index : 2 * index + 2]
                layer.conv_kernel_size[0] = inputs.shape[-1]
            if self._recording is not None:
                layer.activate_past_recording(**self._recording)
        self._depth = 0

    def _fit(self, like: Sequence[Tensor]) -> None:
        if self._state and len(self._state[0]) == len(like[0]):
            return
        with torch.inference_mode(False):  # or the layers could not write to them outside that mode
            self._state, self._backup = ([each.new_empty(each.shape) for each in like] for _ in range(2))
        self.epoch += 1

    def selected(self, rows: Sequence[int]) -> list[Tensor]:
        index = torch.tensor(rows)
        return [each.detach()[index] for each in self.read()]

    def close(self) -> None:
        self.write([])
        self._state, self._backup = [], []
        for layer in self._layers:
            layer.conv_states[0] = layer.recurrent_states[0] = None

    def record(self, options: dict[str, int] | None) -> None:
        """Begins to keep the past, with the keywords of the stock `activate_past_recording`. None ends it."""
        if self._layers and options != self._recording:
            for layer in self._layers:
                layer.record_past = False
            self._recording = options
            self.write(self.read())

    def expect(self, tokens: int) -> None:
        """Comes before each run of the model. Of a long run, the layers keep the states of the last few tokens."""
        if self._recording is not None:
            if tokens > (kept := self._recording.get("recurrent_states_to_keep", 0)) + 1:
                self.write(self.read())  # the past would have a gap
                tokens = kept
            self._depth += tokens
            self.epoch += 1

    def check_crop(self, tokens: int) -> None:
        if tokens and self._layers and not (tokens <= self._depth and self._layers[0].is_croppable):
            raise UnsupportedError(
                f"Cannot drop {tokens} of the cached tokens, as this model's recurrent layers have absorbed them",
                "Keep a fork() of the cache from the point to go back to, or call reset()",
            )

    def crop(self, tokens: int) -> None:
        if self.recording:
            for layer in self._layers if tokens else ():
                layer.crop(-tokens)
            self.write(self.read())

    def backup(self) -> list[Tensor]:
        """A copy of the state, which lasts until the next is taken."""
        if state := self.read():
            self._fit(state)
            _copy(self._backup, state)
        return state and self._backup

    def adopt(self) -> None:
        """Comes after a first pass, in which the layers make tensors of their own."""
        if not self.recording:
            self.write(self.read())


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    with torch.no_grad():
        for kind in (slice(0, None, 2), slice(1, None, 2)):  # tensors of one dtype take one launch
            torch._foreach_copy_(list(targets[kind]), list(sources[kind]))


def _leave_inference_mode(layer: Any) -> None:
    """A stock layer may count tokens in a tensor, which it makes or moves in whatever mode is on."""
    for name, value in vars(layer).items():
        if isinstance(value, Tensor) and value.is_inference():
            with torch.inference_mode(False):
                setattr(layer, name, value.clone())
