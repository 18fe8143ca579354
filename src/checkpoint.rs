//! The checkpoints of a VM that is not running.
