"""How speech code reaches a model. There is one recognizer for each kind of model."""
