"""Callbacks for trainers. Each module imports its trainer, which is an optional extra."""
