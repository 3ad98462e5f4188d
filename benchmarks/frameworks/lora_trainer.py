"""A LoRA fine-tune with Hugging Face's Trainer on ragged batches, and then `generate()`."""

import random
import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

backend = sys.argv[1] if sys.argv[1:] else "inductor"
set_seed(0)
config = LlamaConfig(
    vocab_size=97,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    pad_token_id=0,
)
lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
model = get_peft_model(LlamaForCausalLM(config), lora)
texts = [torch.randint(3, 97, (random.randint(5, 24),)) for _ in range(30)]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    num_train_epochs=1,
    torch_compile_backend=backend,
    use_cpu=True,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, data_collator=collate, train_dataset=texts)
trainer.train()
model.eval()
print(model.generate(input_ids=texts[0][None], max_new_tokens=6, do_sample=False))
