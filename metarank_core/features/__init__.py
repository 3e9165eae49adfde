"""Run pretrained networks over pictures. Only `outputs` can be imported without torch."""
