# python examples/cli.py fit --config examples/configs/worker_tuner.yaml
seed_everything: 0
model: train.Classifier
data: train.Data
trainer:
  max_steps: 100
  callbacks:
    - class_path: lightning_dataperf.WorkerTuner
      init_args:
        max_workers: 8
