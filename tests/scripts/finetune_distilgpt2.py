"""Fine-tune distilgpt2 on the Python language reference, the usual way."""

from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    get_scheduler,
    set_seed,
)

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH = 3, 2, 32

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(MODEL)

texts = [topics[name] for name in sorted(topics)[: STEPS * BATCH]]
examples = [tokenizer(text, truncation=True, max_length=LENGTH) for text in texts]
collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
loader = DataLoader(examples, batch_size=BATCH, shuffle=True, collate_fn=collate)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
scheduler = get_scheduler("linear", optimizer, num_warmup_steps=0, num_training_steps=STEPS)

model.train()
for step, batch in enumerate(loader):
    loss = model(**batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    print(f"step {step}  loss {loss.item():.6f}")
