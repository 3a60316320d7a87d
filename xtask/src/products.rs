//! The programs that are shipped.

/// One shipped program.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    /// The name of the executable.
    pub name: &'static str,
    /// The Cargo package that builds the executable.
    pub package: &'static str,
    /// Where the program runs.
    pub runs_in: RunsIn,
}

/// Where a program runs, which decides how it is shipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunsIn {
    /// In a pod, so the image has it.
    Container,
    /// Directly on a node, so a release has it as a file of its own.
    Host,
}

/// Every shipped program. The tarball has all of them.
pub const PRODUCTS: &[Product] = &[
    Product { name: "cloud-controller-manager", package: "azure-ccm", runs_in: RunsIn::Container },
    Product { name: "cloud-node-manager", package: "azure-ccm-node-manager", runs_in: RunsIn::Container },
    Product { name: "health-probe-proxy", package: "azure-ccm-health-probe-proxy", runs_in: RunsIn::Container },
    Product { name: "acr-credential-provider", package: "azure-ccm-acr-credential-provider", runs_in: RunsIn::Host },
];

/// A variable that the image sets. Without it, glibc comes to put the large bodies of requests and answers among small blocks,
/// and cannot give their memory back.
pub const ALLOCATOR_VARIABLE: (&str, &str) = ("GLIBC_TUNABLES", "glibc.malloc.mmap_threshold=65536");

/// Cargo's arguments that select the packages of [`PRODUCTS`].
pub fn package_arguments() -> Vec<String> {
    PRODUCTS.iter().map(|product| format!("--package={}", product.package)).collect()
}
