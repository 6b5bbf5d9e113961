"""Rules by name, from configs, and back to configs."""
