"""TunedLoader and the parts under it. `docs/architecture.md` follows one batch through them."""
