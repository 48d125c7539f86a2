"""Records logits and histories from real generations, for the benchmark's gpt2 and smollm2 cases.

    python bench/record.py build/recording.bin

The file holds, for each model: int32 vocabulary, int32 rows, then for each row int32 prompt length,
int32 output length, the int32 tokens of both, and the f32 logits that followed them.
"""

import argparse
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPTS = (
    "Write a long story about a lighthouse keeper who finds a letter.",
    "Explain how a compiler turns source code into a running program.",
    "Write a Python function that merges two sorted lists, with tests.",
    "Describe a week of travel through Portugal, day by day.",
    "The city council met on Tuesday to discuss the new budget.",
)
STEPS = 192
RECORDED_STEPS = (6, 43, 80, 117, 154, 191)


def record(name: str, file: BinaryIO) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = list(PROMPTS)
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": text}] for text in texts]
        texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    generated = model.generate(
        **inputs,
        do_sample=True,
        temperature=0.8,
        top_p=0.95,
        min_new_tokens=STEPS,
        max_new_tokens=STEPS,
        output_logits=True,
        return_dict_in_generate=True,
        pad_token_id=tokenizer.pad_token_id,
    )
    outputs = generated.sequences[:, inputs.input_ids.shape[1] :]
    rows = [(request, step) for request in range(len(texts)) for step in RECORDED_STEPS]
    file.write(np.array([model.config.vocab_size, len(rows)], np.int32).tobytes())
    for request, step in rows:
        prompt = inputs.input_ids[request][inputs.attention_mask[request].bool()].tolist()
        output = outputs[request, :step].tolist()
        file.write(np.array([len(prompt), len(output), *prompt, *output], np.int32).tobytes())
        file.write(generated.logits[step][request].float().numpy().tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description="Record real logits for the benchmark.")
    parser.add_argument("path", type=Path)
    path = parser.parse_args().path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        for name in MODELS:
            record(name, file)
    partial.replace(path)


if __name__ == "__main__":
    main()
