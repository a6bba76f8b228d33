"""Adapters in the formats of PyTorch's tools, both ways: PEFT's LoRA, and ChatGLM's P-tuning v2.

A LoRA adapter adds alpha / rank * B @ A to a weight [out, in], where A is [rank, in] and B is [out, rank].
"""
