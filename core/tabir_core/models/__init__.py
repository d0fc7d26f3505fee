"""The job's model and loss, and which of the model's tensors are exchanged between the parties."""
