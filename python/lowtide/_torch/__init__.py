"""What several products need of PyTorch: devices, storages, modes and facts about ops."""
