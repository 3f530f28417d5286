"""What a profile reads from torch: saved tensors, each allocation, and a device's clock."""
