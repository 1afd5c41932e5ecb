"""NeMo's formats: manifests, tarred sets and `input_cfg`. NeMo itself is never imported."""
