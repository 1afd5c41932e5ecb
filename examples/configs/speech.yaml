# python examples/made_up_speech.py
# python examples/cli.py fit --config examples/configs/speech.yaml
seed_everything: 0
model:
  class_path: language_id.Identifier
  init_args:
    languages: [cy, de, en]
data:
  class_path: lightning_dataperf.WeightedLangDataModule
  init_args:
    train_cuts: made_up/speech/train.jsonl.gz
    val_cuts: made_up/speech/dev.jsonl.gz
    weights: {en: 2, de: 1, cy: 1}
    max_duration: 30
trainer:
  max_epochs: 2
  log_every_n_steps: 10
