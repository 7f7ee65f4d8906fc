"""What a whole step of a model would launch and allocate, from plans on fake tensors. Nothing runs."""
