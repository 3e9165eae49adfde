"""Full fine-tuning, with one training step for the CPU and the GPU."""
