"""Decides whether a stored training is still valid for the current code.

A training's cache key covers its code. `tracer` records its other reads, `dependencies` digests
them, and `revalidation` repeats one training, since no tracer sees every read.
"""
