"""The primitives behind the block algebra, once for each kind of hardware."""
