# python examples/cli.py fit --config examples/configs/auto_pin_memory.yaml
seed_everything: 0
model: train.Classifier
data: train.Data
trainer:
  max_steps: 30
  callbacks:
    - class_path: lightning_dataperf.AutoPinMemory
