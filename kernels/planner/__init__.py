"""The kernels that turn a batch's lengths into work items, on the device."""
