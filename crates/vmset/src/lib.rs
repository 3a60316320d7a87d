//! The VmSet trait, its vocabulary, a registry and a conformance suite.
