# python examples/cli.py fit --config examples/configs/stage_profiler.yaml
seed_everything: 0
model: train.Classifier
data: train.Data
trainer:
  max_steps: 30
  callbacks:
    - class_path: lightning_dataperf.StageProfiler
      init_args:
        stages:
          features: [net.0, net.1]
          head: net.3
        steps: 5
