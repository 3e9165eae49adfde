"""A saved model: its record and folder, and loading, predicting, evaluating and exporting."""
