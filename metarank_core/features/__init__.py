"""Run pretrained networks over pictures."""
