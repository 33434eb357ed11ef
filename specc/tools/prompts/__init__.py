"""Reads the prompts that `bench` and `train` are given."""

from specc.tools.prompts.entries import PromptEntry
from specc.tools.prompts.files import prompt_files, read_prompts

__all__ = ["PromptEntry", "prompt_files", "read_prompts"]
