"""CTGAN (Xu et al., 2019). It trains on the records themselves, and gives no privacy guarantee."""
