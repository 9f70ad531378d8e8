"""From a tensor to its sketch, on the tensor's device."""
