# python examples/made_up_videos.py
# python examples/cli.py fit --config examples/configs/video.yaml
seed_everything: 0
model:
  class_path: clip_classifier.Classifier
  init_args:
    classes: 4
data:
  class_path: lightning_dataperf.DALIVideoDataModule
  init_args:
    train_files: made_up/videos/train
    val_files: made_up/videos/val
    sequence_length: 4
    fps: 12.5
    sampling: random
    clips_per_video: 6
    transform: clip_classifier.random_crop
    eval_transform: clip_classifier.centre_crop
trainer:
  max_epochs: 3
  log_every_n_steps: 10
