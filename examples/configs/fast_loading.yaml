# python examples/cli.py fit --config examples/configs/fast_loading.yaml
seed_everything: 0
model: train.Classifier
data: train.Data
trainer:
  max_steps: 10
  callbacks:
    - class_path: lightning_dataperf.FastLoading
