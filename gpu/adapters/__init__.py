"""LoRA adapters in the runner. No layer knows of them: `kernels.py` puts them around the model's matrices."""
