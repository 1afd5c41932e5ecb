"""A plain LightningCLI, for the files in configs/. It needs `pip install 'jsonargparse[signatures]<5'`.

python examples/cli.py fit --config examples/configs/data_time_monitor.yaml
"""

from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI()
