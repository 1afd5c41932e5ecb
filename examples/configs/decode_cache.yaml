# python examples/cli.py fit --config examples/configs/decode_cache.yaml
seed_everything: 0
model: train.Classifier
data: train.Data
trainer:
  max_steps: 100
  callbacks:
    - class_path: lightning_dataperf.DecodeCache
      init_args:
        max_bytes: 50000000000
