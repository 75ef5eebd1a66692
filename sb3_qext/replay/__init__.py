"""The replay buffer: observation storages, the n-step gather and samplers."""
