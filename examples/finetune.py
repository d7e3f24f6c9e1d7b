"""Fine-tunes a language model under Trainer. Run it with and without ``python -m pyutils run``.

Needs transformers and accelerate. The model is downloaded from the Hugging Face hub.
"""

import argparse
import tempfile
from typing import Any

import torch
import transformers
from corpus import add_text_arguments, load_sentences

LONGEST_SENTENCE, LONGEST_PASSAGE = 96, 128


class Report(transformers.TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            step, tokens = state.global_step, state.num_input_tokens_seen
            print(f"step {step:3}  loss {logs['loss']:.4f}  tokens {tokens}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_text_arguments(parser)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--masked", action="store_true", help="the model is a masked one")
    parser.add_argument("--order", choices=["random", "group_by_length"], default="random")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=16)
    options = parser.parse_args()
    if min(options.steps, options.batch_size) < 1:
        parser.error("--steps and --batch-size must be at least 1")
    sentences = load_sentences(options.text, options.encoding)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if options.masked:
        model = transformers.AutoModelForMaskedLM.from_pretrained(options.model)
        passages = [" ".join(sentences[start : start + 16]) for start in range(len(sentences))]
        rows = tokenizer(passages, truncation=True, max_length=LONGEST_PASSAGE)["input_ids"]
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
        rows = tokenizer(sentences, truncation=True, max_length=LONGEST_SENTENCE)["input_ids"]

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            train_sampling_strategy=options.order,
            dataloader_pin_memory=torch.cuda.is_available(),
            include_num_input_tokens_seen="non_padding",
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, options.masked),
            train_dataset=[{"input_ids": row} for row in rows],
            callbacks=[Report()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    main()
