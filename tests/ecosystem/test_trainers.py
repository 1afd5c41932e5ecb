"""Everything of ours together, beside what else people give a Trainer."""

import csv
import json
import multiprocessing
import socket
import subprocess
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from lightning_dataperf import CachedDataset
from tests import support
from tests.ecosystem.support import EVERY_KIND, KINDS, callbacks, data, fit


@pytest.mark.parametrize("kind", KINDS)
def test_under_pytorch_lightning(kind):
    ours = callbacks()
    assert fit(kind, *ours, namespace=pytorch_lightning) == fit(kind)
    assert ours[0].report().loops["train"].steps >= 12 and ours[3].report().backward


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
@pytest.mark.parametrize("kind", KINDS)
def test_both_loggers_and_either_bar(kind, bar, capsys):
    board, sheet = TensorBoardLogger("board"), CSVLogger("sheet")
    assert fit(kind, *callbacks(), bar(), logger=[board, sheet], enable_progress_bar=True) == fit(kind)
    events = EventAccumulator(board.log_dir).Reload()
    with open(Path(sheet.log_dir, "metrics.csv")) as file:
        rows = list(csv.DictReader(file))
    for key in ("train/data_time", "val/data_time", *["train/share/de"] * (kind == "speech")):
        logged = [float(row[key]) for row in rows if row[key]]
        assert logged and [event.value for event in events.Scalars(key)] == pytest.approx(logged)
    assert "FPS matmul/conv" in capsys.readouterr().out and Path(board.log_dir, "dataperf.json").exists()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("kind", ["loader", "speech"])
@pytest.mark.slow
def test_other_start_methods(kind, method, said):
    expected, before = fit(kind), multiprocessing.get_start_method()
    multiprocessing.set_start_method(method, force=True)
    try:
        ours = callbacks()
        assert fit(kind, *ours) == expected
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert ours[1].decisions[-1].workers >= 1 and not said("not tuned")


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def training_step(self, batch):
        return self.net(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.slow
def test_a_compiled_module_gets_the_same_weights_and_no_more_graphs():
    def run(*given):
        torch.compiler.reset()
        support.seed()
        model, graphs = Plain(), []
        compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
        support.trainer(*given, max_epochs=2).fit(compiled, DataLoader(support.Features(), 4, shuffle=True))
        return support.weights(model), len(graphs)

    assert run(*callbacks()) == run() and run()[1] == 1


@pytest.mark.parametrize("cached", [False, True])
def test_a_hugging_face_dataset_with_a_tokenizers_collator(cached, said):
    import datasets
    import tokenizers
    import transformers

    texts = [" ".join(f"w{number * k % 17}" for k in range(1 + number % 9)) for number in range(64)]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train_from_iterator(texts, tokenizers.trainers.WordLevelTrainer(special_tokens=["[PAD]", "[UNK]"]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    rows = datasets.Dataset.from_dict({"text": texts})
    rows.map(lambda some: tokenizer(some["text"]), batched=True, remove_columns="text").save_to_disk("rows")
    rows = datasets.load_from_disk("rows")

    def run(dataset, *given):
        support.seed()
        model, collate = support.Recorder(), transformers.DataCollatorWithPadding(tokenizer)
        support.trainer(*given, max_epochs=2).fit(model, DataLoader(dataset, 8, shuffle=True, collate_fn=collate))
        return [(type(batch), {key: value.tolist() for key, value in batch.items()}) for batch in model.batches]

    ours = callbacks()
    assert run(CachedDataset(rows) if cached else rows, *ours) == run(rows)
    assert ours[1].decisions[-1].workers >= 1 and not said("not tuned")
    assert ours[0].report().loops["train"].samples == 128


@pytest.mark.slow
def test_two_nodes_on_loopback():
    for kind in EVERY_KIND:
        data(kind)
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    nodes = [
        subprocess.Popen(
            support.script_command("two_nodes.py", *EVERY_KIND),
            env=support.script_environment() | cluster | {"NODE_RANK": node, "XDG_CACHE_HOME": f"{Path.cwd()}/{node}"},
        )
        for node in "01"
    ]
    try:
        assert [node.wait(150) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    first, second = (json.loads(Path(f"node{node}.json").read_text()) for node in "01")
    for kind in EVERY_KIND:
        (ours, plain), (others, _) = first[kind], second[kind]
        assert ours == plain and len(ours[0]) == len(others[0]) and ours[0] != others[0]
        assert sorted(sum(ours[1] + others[1], [])) == sorted(sum(fit(kind, num_sanity_val_steps=0)[1], []))
    assert [rank["rank"] for rank in json.loads(Path("dataperf.json").read_text())["ranks"]] == [0, 1]
