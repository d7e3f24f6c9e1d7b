"""What the training scripts that descend from DETR and DeiT expect of their ``utils.py``."""

__all__: list[str] = []
