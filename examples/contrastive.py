"""Fine-tunes all-MiniLM-L6-v2 contrastively at batch 512, in the memory of batch 32.

It learns to match the names of PyTorch's functions with their descriptions. Needs transformers.
"""

import lowtide
import torch
import transformers
from torch.nn import functional as F

NAME, BATCH, STEPS = "sentence-transformers/all-MiniLM-L6-v2", 512, 2
device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
torch.manual_seed(0)
model = transformers.AutoModel.from_pretrained(NAME).to(device).train()
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)

pairs = {}
for module in (torch, torch.nn, torch.linalg, torch.special, torch.fft):
    for name in module.__all__ if module is torch else dir(module):
        paragraphs = str(getattr(module, name).__doc__).strip().split("\n\n")
        if text := next((it for it in paragraphs[:2] if "(" not in it[:40] and len(it) > 20), None):
            pairs[text] = name.replace("_", " ")
options = {"padding": True, "truncation": True, "return_tensors": "pt"}
names = tokenizer(list(pairs.values())[:BATCH], max_length=6, **options).to(device)
texts = tokenizer(list(pairs)[:BATCH], max_length=26, **options).to(device)
assert len(names.input_ids) == BATCH


def embed(batch):
    mask = batch["attention_mask"][..., None]
    return F.normalize((model(**batch).last_hidden_state * mask).sum(1))


def backward(embed, rows):
    left, right = (embed({key: it[:rows] for key, it in side.items()}) for side in (names, texts))
    loss = F.cross_entropy(20 * left @ right.T, torch.arange(rows, device=device))
    loss.backward()
    return loss.item()


def measured(embed, rows):
    """The loss, and the memory that the step took above the weights and optimizer state."""
    model.zero_grad()
    with lowtide.profile() as idle:
        pass
    with lowtide.profile() as profile:
        loss = backward(embed, rows)
    return loss, (profile.peak_active - idle.peak_active) / 2**20


_, small = measured(embed, 32)
print(f"Batch 32, plainly: {small:.0f} MiB")

# Later chunks run beside all the gradients, which a plain step has only at its end.
chunked, optimizer = lowtide.chunked(embed, size=16), torch.optim.AdamW(model.parameters(), 5e-5)
losses = []
for _ in range(STEPS):
    loss, large = measured(chunked, BATCH)
    optimizer.step()
    losses.append(loss)
    print(f"Batch {BATCH}, chunked: {large:.0f} MiB, loss {loss:.3f}", flush=True)
    assert large <= small
print(chunked.last)
assert losses[-1] < losses[0]
