"""Only a pickle from an earlier release imports this, since each of those names `core` first."""

from optrules.released.names import resolve_old_names

resolve_old_names()
