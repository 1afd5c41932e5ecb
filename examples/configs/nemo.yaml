# python examples/made_up_speech.py
# python examples/cli.py fit --config examples/configs/nemo.yaml
seed_everything: 0
model:
  class_path: language_id.Identifier
  init_args:
    languages: [cy, de, en]
data:
  class_path: lightning_dataperf.WeightedLangDataModule
  init_args:
    train_cuts: examples/input_cfg.yaml
    val_cuts: made_up/speech/dev.jsonl.gz
    max_duration: 30
    quadratic_duration: 15
    max_cuts: 32
trainer:
  max_epochs: 1
  log_every_n_steps: 10
