"""The papers' networks. PyTorch trains them; NumPy alone scores them."""
