"""Hugging Face's `Trainer`, with a last group of accumulated batches that is not full."""

import sys
from pathlib import Path

import datasets
from tokenizers import Tokenizer
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    set_seed,
)

set_seed(0)
words = Tokenizer.from_file(f"{sys.argv[1]}/texts/tokenizer.json")
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
texts = datasets.load_from_disk(f"{sys.argv[1]}/texts/arrow")
config = BertConfig(vocab_size=64, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
trainer = Trainer(
    BertForSequenceClassification(config),
    TrainingArguments(
        "output",
        num_train_epochs=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    ),
    train_dataset=texts.map(tokenizer, input_columns="text", batched=True, keep_in_memory=True),
    processing_class=tokenizer,
)
trainer.train()
Path("seen.txt").write_text(repr(trainer.model.classifier.weight.tolist()))
