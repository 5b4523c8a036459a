from trajframe.table.batch import StepBatch as Segment  # noqa: F401
