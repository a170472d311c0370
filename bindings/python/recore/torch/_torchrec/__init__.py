"""TorchRec's collections and sharders. Importing them needs TorchRec."""
