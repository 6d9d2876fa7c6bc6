"""The parts of the suite `finetunes`: its jobs, its training loops and its processes."""
