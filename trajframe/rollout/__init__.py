"""Our own loop: agents, blocks of lanes, the driver and its workers."""
