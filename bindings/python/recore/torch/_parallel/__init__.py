"""Patches that let DDP, FSDP2 and `torch.distributed.checkpoint` handle tables."""
