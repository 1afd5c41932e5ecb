# python examples/cli.py fit --config examples/configs/exact_resume.yaml
# python examples/cli.py fit --config examples/configs/exact_resume.yaml --trainer.max_steps 30 --ckpt_path checkpoints/last.ckpt
seed_everything: 0
model: train.Classifier
data: train.Data
trainer:
  max_steps: 20
  callbacks:
    - class_path: lightning_dataperf.ExactResume
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        dirpath: checkpoints
        every_n_train_steps: 10
        save_last: true
