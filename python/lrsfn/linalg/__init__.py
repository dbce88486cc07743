"""Sketches, eigensolvers and the preconditioner, on operators."""
