"""The loops that compute a layer, and the layouts of the tensors that they read and write."""
