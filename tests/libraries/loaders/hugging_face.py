"""Hugging Face's `datasets`, collators and accelerate."""

import datasets
import torch
from accelerate import Accelerator
from tokenizers import Tokenizer
from torch.utils.data import DataLoader
from torchvision.transforms.functional import to_tensor
from transformers import DataCollatorForLanguageModeling, DataCollatorWithPadding, PreTrainedTokenizerFast

from tests.libraries.files import SAMPLES
from tests.libraries.loaders.vision import image_folder_v1


def tokenizer(data):
    words = Tokenizer.from_file(str(data / "texts/tokenizer.json"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", mask_token="[MASK]")


def tokenized(data):
    texts = datasets.load_from_disk(data / "texts/arrow")
    return texts.map(tokenizer(data), input_columns="text", remove_columns="text", batched=True, keep_in_memory=True)


def padding_loader(data):
    return DataLoader(tokenized(data), 4, shuffle=True, collate_fn=DataCollatorWithPadding(tokenizer(data)))


def masking_loader(data, workers):
    """With a seed, the collator makes a generator of its own on first use."""
    collator = DataCollatorForLanguageModeling(tokenizer(data), seed=7)
    return DataLoader(
        tokenized(data).remove_columns("label"), 4, shuffle=True, num_workers=workers, collate_fn=collator
    )


def unseeded_masking_loader(data):
    """One text many times, so that masks that repeat give batches that repeat."""
    texts = tokenized(data).remove_columns("label").select([0] * SAMPLES).add_column("row", list(range(SAMPLES)))
    collator = DataCollatorForLanguageModeling(tokenizer(data))
    return DataLoader(texts, 4, shuffle=True, num_workers=2, collate_fn=collator)


def _to_tensors(rows):
    return {"pixels": [to_tensor(picture) for picture in rows["image"]], "label": rows["label"]}


def pictures(data):
    return datasets.load_from_disk(data / "pictures/arrow").with_transform(_to_tensors)


def streaming_loader(data, workers):
    stream = datasets.load_from_disk(data / "pictures/arrow").to_iterable_dataset(num_shards=4)
    return DataLoader(stream.shuffle(seed=0, buffer_size=8).with_format("torch"), 4, num_workers=workers)


def _accelerator():
    """An epoch has six batches, so its last step syncs only if the loader tells accelerate that the epoch is ending."""
    return Accelerator(cpu=True, gradient_accumulation_steps=4)


def unprepared_loader(data):
    return DataLoader(image_folder_v1(data), 4, shuffle=True)


def prepared_loader(data):
    return _accelerator().prepare(unprepared_loader(data))


def accumulate(loader):
    """Each batch, with whether its step syncs the gradients."""
    accelerator, model = _accelerator(), torch.nn.Identity()
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                yield batch, accelerator.sync_gradients


def prepare_and_accumulate(loader):
    return accumulate(_accelerator().prepare(loader))
