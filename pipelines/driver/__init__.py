"""The driver: IREE's compile flow with stops for our passes, run in a worker process."""
