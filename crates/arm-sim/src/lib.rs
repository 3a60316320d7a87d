//! A stateful Azure Resource Manager for tests, the demo and benchmarks.
