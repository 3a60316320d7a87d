//! Set-up, tests, the demo and release builds.

fn main() {}
