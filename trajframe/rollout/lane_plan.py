from trajframe.rollout.plan import SEPARATE_BLOCK_LANES, LanePlan, plan_lanes  # noqa: F401
