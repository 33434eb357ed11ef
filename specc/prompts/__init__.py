"""Reads the prompts that `bench` and `train` are given."""

from specc.prompts.entries import PromptEntry
from specc.prompts.files import prompt_files, read_prompts

__all__ = ["PromptEntry", "prompt_files", "read_prompts"]
