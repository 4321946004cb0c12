"""Fine-tunes a causal language model with the transformers Trainer."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from sweeper.integrations.transformers import SweeperCallback

# Longer blocks are easier to predict, so every trial is judged on blocks of one size.
EVALUATION_BLOCK_SIZE = 128


def blocks(tokens, size):
    return [{"input_ids": block, "labels": block} for block in tokens.unfold(0, size, size)]


def objective(trial, model_name, text_file=None, steps=60, evaluation_blocks=16):
    manual = "\n".join(dict.fromkeys(topics.values()))
    text = Path(text_file).read_text(encoding="utf-8") if text_file else manual
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    held_out = evaluation_blocks * EVALUATION_BLOCK_SIZE

    # A trial that runs out of memory runs again: first with smaller micro-batches, which add up
    # to the same batch, and then with gradient checkpointing.
    batch_size = trial.params["batch_size"]
    micro_batch = trial.micro_batch(batch_size)
    checkpointing = trial.fallback("gradient_checkpointing", [False, True])

    arguments = TrainingArguments(
        output_dir=str(trial.dir),
        seed=trial.seed,
        learning_rate=trial.params["lr"],
        per_device_train_batch_size=micro_batch,
        per_device_eval_batch_size=micro_batch,
        gradient_accumulation_steps=batch_size // micro_batch,
        gradient_checkpointing=checkpointing,
        fp16=torch.cuda.is_available(),
        dataloader_pin_memory=torch.cuda.is_available(),
        max_steps=steps,
        eval_strategy="steps",
        eval_steps=max(1, steps // 4),
        logging_steps=max(1, steps // 4),
        save_steps=max(1, steps // 2),
        save_total_limit=1,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(model_name),
        args=arguments,
        train_dataset=blocks(tokens[held_out:], trial.params["block_size"]),
        eval_dataset=blocks(tokens[:held_out], EVALUATION_BLOCK_SIZE),
        callbacks=[SweeperCallback("eval_loss")],
    )
    trainer.train(resume_from_checkpoint=trial.last_checkpoint)
    return trainer.evaluate()["eval_loss"]
