"""What every back end on torch needs of its hardware: a device, the rules of a GPU, and exchanges among ranks."""
