"""Reads the LoRA adapters that peft saves, without peft or torch, and matches them to a native model's layers."""
