"""From past fine-tuning to a ranking: the paper's method, the fused ranker and their back-test."""
