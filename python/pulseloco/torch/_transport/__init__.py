"""How ranks and sites reach each other: process groups, gloo, NCCL and `join_sites`."""
