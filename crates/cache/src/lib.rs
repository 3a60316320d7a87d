//! A keyed cache with single flight and explicit freshness.
