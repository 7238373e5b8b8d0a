"""Keeping objects between processes: `save` and `load`, and `upgrade` for old checkpoints."""
