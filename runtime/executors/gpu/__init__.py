"""Replays a GPU launch plan. Only `driver` needs a GPU; the rest is tested on emulated ones."""
