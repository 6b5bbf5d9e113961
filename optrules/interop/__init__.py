"""Other libraries' rules and updates."""
