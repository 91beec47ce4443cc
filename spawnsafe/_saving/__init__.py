"""Writing checkpoints: `spawnsafe.save`, and `torch.save` under the opt-in."""
