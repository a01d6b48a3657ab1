"""Makes one section a configuration: its kernels, buffers, sites and routes, and the homes of its tensors."""
