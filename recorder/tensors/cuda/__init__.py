"""When the recorder may use a CUDA device, on which stream, and how long it waits for one."""
