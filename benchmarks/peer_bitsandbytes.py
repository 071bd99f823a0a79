"""`peer_bitsandbytes.py MODEL OUT` loads a model in NF4 with double quantization, and saves it."""

import sys

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

if __name__ == "__main__":
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=nf4).save_pretrained(sys.argv[2])
