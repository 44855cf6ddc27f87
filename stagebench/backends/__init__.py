"""The training backends. Each subpackage implements the `base.Backend` interface."""
