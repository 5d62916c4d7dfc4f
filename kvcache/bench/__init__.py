"""`kvcache bench`: speed as a ratio to a peer in the same run. `catalogue.py` lists what is compared."""
