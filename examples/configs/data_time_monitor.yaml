# python examples/cli.py fit --config examples/configs/data_time_monitor.yaml
seed_everything: 0
model: train.Classifier
data: train.Data
trainer:
  max_steps: 30
  callbacks:
    - class_path: lightning_dataperf.DataTimeMonitor
      init_args:
        log_every_n_steps: 10
        print_every_n_steps: 10
