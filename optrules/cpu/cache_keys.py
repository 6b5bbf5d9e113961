"""Keys under which PyTensor caches the code that calls a step."""

from functools import cache
from hashlib import sha256
from importlib.resources import files


def cache_key(text: str) -> str:
    """A key for `text` that also changes with any edit to this back end."""
    return sha256(_back_end_digest() + text.encode()).hexdigest()


@cache
def _back_end_digest() -> bytes:
    modules = sorted(files(__package__).iterdir(), key=lambda module: module.name)
    return sha256(b"".join(m.read_bytes() for m in modules if m.name.endswith(".py"))).digest()
