"""Model archives, restricted unpickling and migrations."""
