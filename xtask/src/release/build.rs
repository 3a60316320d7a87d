//! Static executables for this machine's architecture.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use flate2::Compression;

use crate::{
    cargo, output,
    products::{PRODUCTS, Product, package_arguments},
    root, run, target,
};

const LINK_STATICALLY: &str = "-Ctarget-feature=+crt-static";

/// How the programs of a release are compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    /// Optimised, for users.
    Release,
    /// From what the tests have compiled, to try the packaging quickly.
    Debug,
}

impl Profile {
    /// Where the files go. Debug builds are kept apart, so that none is published by mistake.
    pub fn dist_folder(self) -> PathBuf {
        match self {
            Self::Release => target().join("dist"),
            Self::Debug => target().join("dist-debug"),
        }
    }

    pub(super) fn compression(self) -> Compression {
        match self {
            Self::Release => Compression::best(),
            Self::Debug => Compression::none(),
        }
    }
}

/// A built program.
pub struct Executable {
    /// Which program it is.
    pub product: Product,
    /// The contents of its file.
    pub bytes: Vec<u8>,
}

pub(super) fn target_triple() -> String {
    format!("{}-unknown-linux-gnu", std::env::consts::ARCH)
}

/// Builds every product, and starts each once, so that no program is shipped that cannot run.
pub(super) fn static_executables(profile: Profile) -> Result<Vec<Executable>> {
    ensure!(cfg!(target_os = "linux"), "releases are built on Linux");
    let folder = match profile {
        Profile::Release => build_release()?,
        Profile::Debug => build_debug()?,
    };
    let mut executables = Vec::new();
    for &product in PRODUCTS {
        let path = folder.join(product.name);
        output(Command::new(&path).arg("--help")).with_context(|| format!("{} does not start", product.name))?;
        executables.push(Executable { product, bytes: fs::read(path)? });
    }
    Ok(executables)
}

fn build_release() -> Result<PathBuf> {
    let home = std::env::home_dir().unwrap_or_else(root);
    let flags = [LINK_STATICALLY.to_owned(), format!("--remap-path-prefix={}=.", home.display())];
    // With an explicit target, the flags do not reach build scripts and macros, which cannot be static.
    run(cargo("build --locked --release --target")
        .arg(target_triple())
        .args(package_arguments())
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\u{1f}")))?;
    Ok(target().join(target_triple()).join("release"))
}

fn build_debug() -> Result<PathBuf> {
    for Product { name, package, .. } in PRODUCTS {
        // `cargo rustc` gives the flags to the last crate alone, so no library is compiled again.
        run(&mut cargo(&format!(
            "rustc --locked --package {package} --bin {name} -- {LINK_STATICALLY} -Cstrip=symbols"
        )))?;
    }
    Ok(target().join("debug"))
}
