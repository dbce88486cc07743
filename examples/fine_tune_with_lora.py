"""Fine-tunes DistilGPT-2 with LoRA in Hugging Face's Trainer, on Python's own help topics.

Needs `pip install lrsfn[transformers]`, and downloads the model (350 MB) on the first run.
"""

import tempfile
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import lrsfn
from lrsfn.integrations.transformers import RecordCallback

MODEL, LENGTH, STEPS = "distilbert/distilgpt2", 32, 20

torch.manual_seed(0)
text = " ".join(" ".join(topics.values()).split())[:100_000]
tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
rows = tokens.unfold(0, LENGTH, LENGTH)
rows = [{"input_ids": row, "labels": row} for row in rows[torch.randperm(len(rows))]]
model = get_peft_model(
    AutoModelForCausalLM.from_pretrained(MODEL), LoraConfig(r=8, fan_in_fan_out=True)
)

with tempfile.TemporaryDirectory() as folder:
    trainer = Trainer(
        model,
        TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            prediction_loss_only=True,
            report_to="none",
        ),
        train_dataset=rows[16:],
        eval_dataset=rows[:16],
        optimizer_cls_and_kwargs=(lrsfn.AdamLRSFN, {"lr": 5e-3}),
    )
    trainer.add_callback(RecordCallback(trainer))
    print(f"held-out loss before: {trainer.evaluate()['eval_loss']:.3f}")
    trainer.train()
    print(f"held-out loss after: {trainer.evaluate()['eval_loss']:.3f}")
