"""Each kind of policy, made to answer the same calls. `rollout/behaviors.py` chooses among them."""
