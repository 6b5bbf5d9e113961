"""Loads a slot from a value that was saved with another codec."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from optrules.graph import Shape
from optrules.records.entries import Entry
from optrules.state.codecs import Codec, codec_named


@dataclass(eq=False)
class Recoded(Entry):
    """Takes a value in its own codec, and writes it to `target` in that one's."""

    target: Entry

    def write(self, value: np.ndarray) -> None:
        decoded = codec_named(self.codec).decoded(value, self.decoded_shape or self.shape)
        self.target.write(codec_named(self.target.codec).encoded(decoded))


def as_offered(
    entries: Mapping[str, Entry], forms: Mapping[str, tuple[str, Shape]]
) -> dict[str, Entry]:
    """The entries, each in the codec and by the name in which `forms` has it."""
    found = {}
    for name, x in entries.items():
        shape, ending = x.decoded_shape or x.shape, name.removeprefix(x.name)
        if name not in forms and x.slot and x.label and (x.codec or "float" in x.dtype):
            for codec in ["", *Codec.by_name]:
                other = Recoded(
                    x.slot, x.label, x.dtype, shape, None, x, codec=codec, decoded_shape=shape
                )
                if other.name + ending in forms:
                    held = codec_named(codec).zeros(shape)
                    name, x = other.name + ending, other
                    is_float64 = not codec and forms[name][0] == "float64"
                    x.dtype, x.shape = "float64" if is_float64 else held.dtype.name, held.shape
                    break
        found[name] = x
    return found
