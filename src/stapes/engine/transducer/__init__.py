"""The engine's side of models that take no prompt, and give tokens frame by frame: TDT and CTC."""
